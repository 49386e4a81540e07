"""However a job ends, the same command finishes the run as if it had not."""

import json
import os
import random
import resource
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from fastdg import evaluation
from fastdg.engine import output
from fastdg.engine.trainer import Trainer
from fastdg.run.run_folder import RunFolder
from tests.support.jobs import Job, before_step, checkpoints, last_state, untimed_metrics
from tests.support.runs import short_run

pytestmark = pytest.mark.slow

# Every kind of state, and no two intervals in step with each other.
STATEFUL = (
    "dcaug.reward=mixed_ema model.dropout=0.1 augment.crop=true sfa.warmup=2 sfa.update_every=3 "
    "data.batch_per_domain=2 data.image_size=16 "
    "train.steps=18 train.log_every=4 train.eval_every=7 train.checkpoint_every=5 data.holdout=0.1"
)


def arguments(digits, out, more=""):
    return short_run(digits, out) + f"{STATEFUL} {more}".split()


@pytest.fixture(scope="module")
def uninterrupted(digits, tmp_path_factory):
    runs = {}

    def run(count, more=""):
        if (count, more) not in runs:
            scratch = tmp_path_factory.mktemp("whole")
            Job(count, arguments(digits, scratch / "run", more), scratch).succeeds()
            runs[count, more] = scratch / "run"
        return runs[count, more]

    return run


def assert_identical(ours, theirs, *more):
    torch.testing.assert_close(last_state(ours), last_state(theirs), atol=0, rtol=0)
    torch.testing.assert_close(*(load_file(out / "model.safetensors") for out in (ours, theirs)), atol=0, rtol=0)
    assert untimed_metrics(ours) == untimed_metrics(theirs)
    results = [json.loads((out / "result.json").read_text()) for out in (ours, theirs)]
    assert results[0].pop("images_per_second") > 0 < results[1].pop("images_per_second") and results[0] == results[1]
    left = {path.name for path in ours.iterdir()} - {".lock", "config.yaml", "metrics.jsonl", "model.safetensors"}
    assert left == {"result.json", "checkpoints", *more} and len(list(ours.glob("checkpoints/*"))) <= 2


def never_finish(rank):
    RunFolder.finish = lambda *_: print("waiting to be killed", file=sys.stderr, flush=True) or signal.pause()


@pytest.mark.parametrize("count", [1, 2])
def test_seeded_random_kills(digits, tmp_path, uninterrupted, count):
    """Each kill comes a random time after an event, to one rank or to all."""
    rng, out = random.Random(count), tmp_path / "run"
    events = {
        "a checkpoint is being written": lambda told: list(out.glob("checkpoints/.*.partial")),
        "start-up": lambda told: "training on" in told,
        "a log line": lambda told: "images/s" in told,
        "another file is being written": lambda told: list(out.glob(".*.partial")),
        "an evaluation": lambda told: "source validation" in told,
    }
    for event in [*events.values(), *rng.sample(list(events.values()), 2)]:
        job = Job(count, arguments(digits, out, "train.checkpoint_every=1"), tmp_path, never_finish)
        job.until(lambda: event(job.stderr(0)) or "waiting to be killed" in job.stderr(0))  # noqa: B023
        time.sleep(rng.choice([0, rng.uniform(0, 0.1)]))
        job.send(signal.SIGKILL, rng.choice([None, 0] if "waiting to" in job.stderr(0) else [None, *range(count)]))
        assert -signal.SIGKILL in job.wait() and "damaged" not in job.stderr() and "Traceback" not in job.stderr()
        assert len(list(out.glob("checkpoints/*"))) <= 3
    assert "resuming" in Job(count, arguments(digits, out), tmp_path).succeeds().stderr()
    assert_identical(out, uninterrupted(count))


def signal_at_step(step, number, which, rank):
    if which in (rank, "all"):
        before_step(step, lambda: os.kill(os.getpid(), number))


@pytest.mark.parametrize(
    ("count", "number", "rank", "more"),
    [
        (1, signal.SIGTERM, 0, ""),
        (1, signal.SIGUSR1, 0, "optim.name=sgd model.name=test_resnet model.freeze_bn=false dcaug.reward=label"),
        (1, signal.SIGINT, 0, "train.precision=fp16 dcaug.reward=label"),
        (2, signal.SIGUSR1, 1, ""),
        (2, signal.SIGINT, "all", ""),
        (3, signal.SIGTERM, 2, ""),  # with three ranks, the order of a sum matters
    ],
)
def test_a_signal_to_any_rank_saves_and_ends_them_all(digits, tmp_path, uninterrupted, count, number, rank, more):
    out = tmp_path / "run"
    job = Job(
        count,
        arguments(digits, out, f"{more} train.checkpoint_every=99"),
        tmp_path,
        partial(signal_at_step, 9, number, rank),
    )
    assert job.wait() == [128 + number] * count and not (out / "result.json").exists()
    (saved,), step = checkpoints(out), 9 if count == 1 else 10
    assert job.stderr().endswith(f"{number.name} after step {step}. Run the same command again to resume\n")
    assert ("loss_scale/scale" in load_file(saved)) == ("fp16" in more)
    assert f"after step {step}" in Job(count, arguments(digits, out, more), tmp_path).succeeds().stderr()
    assert_identical(out, uninterrupted(count, more))


def signal_in_evaluation(which, rank):
    evaluate, calls = evaluation.Evaluator.__call__, []

    def evaluating(*given):
        calls.append(rank)
        if len(calls) == which:
            signal.raise_signal(signal.SIGTERM)
        return evaluate(*given)

    evaluation.Evaluator.__call__ = evaluating


@pytest.mark.parametrize(
    ("count", "which", "step", "evaluated"), [(1, 2, 14, 7), (2, 2, 14, 7), (1, 3, 18, 14), (1, 4, 18, 14)]
)
def test_a_signal_does_not_wait_for_an_evaluation(digits, tmp_path, uninterrupted, count, which, step, evaluated):
    """The third is the last step's, and the fourth is the target's."""
    out = tmp_path / "run"
    assert Job(count, arguments(digits, out), tmp_path, partial(signal_in_evaluation, which)).wait() == [143] * count
    with safe_open(checkpoints(out)[-1], "pt") as file:
        values = json.loads(file.metadata()["checkpoint"])
    assert (values["step"], values["evaluated"]) == (step, evaluated)
    Job(count, arguments(digits, out), tmp_path).succeeds()
    assert_identical(out, uninterrupted(count))


def fill_the_disk(rank):
    """From the third checkpoint on, the system refuses the second half of one."""
    save = Trainer.save

    def saving(self, to):
        if self.step == 15:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
        save(self, to)

    Trainer.save = saving


@pytest.mark.parametrize("count", [1, 2])
def test_a_full_disk_leaves_the_last_good_checkpoints(digits, tmp_path, uninterrupted, count):
    out = tmp_path / "run"
    job = Job(count, arguments(digits, out), tmp_path, fill_the_disk)
    assert job.wait() == [1] * count and job.stderr().count(f"cannot write {out}/checkpoints/step-15.safetensors") == 1
    assert sorted(path.name for path in out.glob("checkpoints/*")) == ["step-10.safetensors", "step-5.safetensors"]
    Job(count, arguments(digits, out), tmp_path).succeeds()
    assert_identical(out, uninterrupted(count))


@pytest.mark.parametrize("damaged", [1, 2])
def test_a_damaged_checkpoint_falls_back_with_a_warning(digits, tmp_path, uninterrupted, damaged):
    out = tmp_path / "run"
    Job(1, arguments(digits, out), tmp_path, partial(signal_in_evaluation, 2)).wait()
    for path in checkpoints(out)[-damaged:]:
        path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    (out / "metrics.jsonl").write_text('{"step": 4, "lo')
    (out / "model.safetensors").unlink()
    told = Job(1, arguments(digits, out), tmp_path).succeeds().stderr()
    assert f"warning: the checkpoint {out}/checkpoints/step-14.safetensors is damaged" in told
    assert ("after step 10" if damaged == 1 else "Starting again from step 1") in told
    assert_identical(out, uninterrupted(1))


def test_more_steps_continue_a_finished_run_as_if_it_had_been_that_long(digits, tmp_path, uninterrupted):
    out = tmp_path / "run"
    for steps in (1, 14, 17, 18):  # only 14 is a step that the whole run evaluates
        job = Job(1, arguments(digits, out, f"train.steps={steps}"), tmp_path).succeeds()
        assert json.loads((out / "result.json").read_text())["steps"] == untimed_metrics(out)[-1]["step"] == steps
    assert "after step 17" in job.stderr() and "step 16/" not in job.stderr()
    assert json.loads((out / "previous/result.json").read_text())["steps"] == 17
    assert_identical(out, uninterrupted(1), "previous")


def test_two_jobs_cannot_write_to_one_folder(digits, tmp_path, uninterrupted):
    out = tmp_path / "run"
    first = Job(1, arguments(digits, out), tmp_path, partial(signal_at_step, 5, signal.SIGSTOP, 0))
    first.until(lambda: "(stopped)" in Path(f"/proc/{first.ranks[0].pid}/status").read_text())
    second = Job(2, arguments(digits, out), tmp_path)
    statuses = second.wait()
    first.send(signal.SIGCONT)
    assert statuses == [2, 2] and second.stderr().count("another job is training") == 1
    first.succeeds()
    assert_identical(out, uninterrupted(1))


def save_by_the_clock(rank):
    output.SECONDS_BETWEEN_CHECKPOINTS = 0


def test_checkpoints_follow_the_clock_unless_a_number_of_steps_is_given(digits, tmp_path):
    Job(2, short_run(digits, tmp_path / "run"), tmp_path, save_by_the_clock).succeeds()
    assert [path.stem for path in checkpoints(tmp_path / "run")] == ["step-5", "step-6"]


@pytest.mark.parametrize(
    "more",
    [
        "dcaug.reward=label model.name=test_vit model.tune=lora:3 probe.enabled=true wise.enabled=true optim.lr=1e-4",
        "miro.enabled=true sam.kind=sagm optim.layer_decay=0.7 wise.enabled=true train.head_warmup=3",
    ],
)
def test_tuning_resumes_bit_for_bit(digits, tmp_path, uninterrupted, cache, more):
    out = tmp_path / "run"
    for step in (2, 9, 16):
        job = Job(1, arguments(digits, out, more), tmp_path, partial(signal_at_step, step, signal.SIGTERM, "all"))
        assert job.wait() != [0] and "Run the same command again to resume" in job.stderr()
    assert "resuming" in Job(1, arguments(digits, out, more), tmp_path).succeeds().stderr()
    assert_identical(out, uninterrupted(1, more))
