"""How a job of several processes starts and fails, and torchrun itself."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock

from fastdg.cli import main
from fastdg.common.errors import UserError
from fastdg.engine.trainer import Trainer
from tests.support.jobs import PATIENCE, Job, before_step, checkpoints, free_port, until
from tests.support.runs import CHECKOUT, metrics, short_run


def fail_at_step_3(error, rank):
    def fail():
        raise error

    # Rank 2 is as in NCCL, where nothing wakes a rank that waits.
    before_step(3, [lambda: None, fail, lambda: time.sleep(10 * PATIENCE)][rank])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("cannot read the image 7.jpg."), 2, "error: rank 1: cannot read the image 7.jpg.\n"),
        (KeyError("a fault"), 1, "in fail\n    raise error\nKeyError: 'a fault'\n"),
    ],
)
def test_when_one_rank_fails_all_end_with_its_message(digits, tmp_path, error, status, message):
    job = Job(3, short_run(digits, tmp_path / "run"), tmp_path, partial(fail_at_step_3, error))
    assert job.wait() == [status] * 3
    assert job.stderr().count("error: ") == 1 and message in job.stderr() and "lost contact" not in job.stderr()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ("data.target=Neon", 2, "Did you mean 'neon'?"),
        ("data.root=/dev/null", 2, "is not a folder"),
        ("model.pretrained=gone.safetensors", 2, "is not a file"),
        ("optim.name=sgd optim.lr=1e30", 1, "not finite"),
    ],
)
def test_a_mistake_is_reported_once(digits, tmp_path, settings, status, message):
    job = Job(2, short_run(digits, tmp_path / "run") + settings.split(), tmp_path)
    assert job.wait() == [status] * 2 and message in job.stderr()
    assert job.stderr().count("error: ") == 1 and "Traceback" not in job.stderr()


@pytest.mark.slow
def test_more_processes_than_images(digits, tmp_path):
    job = Job(4, [*short_run(digits, tmp_path / "run"), "data.batch_per_domain=1"], tmp_path)
    assert job.wait() == [2] * 4 and "3 images, too few for 4 processes" in job.stderr()


def with_a_seed_of_its_own(rank):
    os.environ["SEED"] = str(rank)


@pytest.mark.slow
def test_ranks_with_other_keys_are_refused(digits, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: demo\nseed: ${oc.env:SEED}")
    job = Job(
        2, [str(tmp_path / "mine.yaml"), *short_run(digits, tmp_path / "run")[1:]], tmp_path, with_a_seed_of_its_own
    )
    assert job.wait() == [2, 2] and "rank 1: seed=1 here, and 0 on rank 0" in job.stderr()


def test_a_world_size_without_a_launcher(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["train", *short_run(digits, tmp_path)]) == 2 and "RANK is not set" in capsys.readouterr().err


def with_little_memory(rank):
    train = Trainer.train_step

    def training(self, batch):
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 300_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        figures = train(self, batch)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        return figures

    Trainer.train_step = training


@pytest.mark.slow
def test_running_out_of_memory_names_the_key_that_cures_it(digits, tmp_path):
    settings = (
        "method=erm data.backend=torch data.image_size=128 data.batch_per_domain=32 train.steps=1 data.target=null"
    )
    arguments = short_run(digits, tmp_path / "run") + settings.split()
    job = Job(1, arguments, tmp_path, with_little_memory)
    assert job.wait() == [1] and "out of memory. Set train.micro_batch" in job.stderr()
    Job(1, [*arguments, "train.micro_batch=4"], tmp_path, with_little_memory).succeeds()


def torchrun(options, arguments, log):
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "-m", "fastdg.train", *arguments]
    with log.open("w") as file:
        return subprocess.Popen(command, cwd=CHECKOUT, stdout=file, stderr=file)


@pytest.mark.slow
def test_torchrun_is_stopped_on_one_node_and_resumed_on_two(digits, tmp_path):
    out, logs = tmp_path / "run", [tmp_path / f"{name}.log" for name in ("alone", "first", "second")]
    arguments, address = short_run(digits, out), f"--master-addr 127.0.0.1 --master-port {free_port()}"
    launcher = torchrun(f"--nproc-per-node 2 {address}", [*arguments, "train.steps=100000"], logs[0])
    try:
        until(lambda: "step 4/" in logs[0].read_text() or launcher.poll() is not None)
    finally:
        launcher.send_signal(signal.SIGUSR1)  # unless told otherwise, torchrun dies of this and passes nothing on
    until(lambda: "Run the same command again" in logs[0].read_text())
    with FileLock(out / ".lock", timeout=PATIENCE):
        steps = int(checkpoints(out)[-1].stem.removeprefix("step-")) // 2 * 2 + 4

    options = f"--nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    nodes = [torchrun(f"{options} {n}", [*arguments, f"train.steps={steps}"], logs[1 + n]) for n in (0, 1)]
    assert [launcher.wait(), *(node.wait(PATIENCE) for node in nodes)] == [-signal.SIGUSR1, 0, 0]
    assert "2 processes)" in logs[1].read_text() and "step" not in logs[2].read_text()
    assert [line["step"] for line in metrics(out) if "loss" in line] == list(range(2, steps + 1, 2))
    assert json.loads((out / "result.json").read_text())["world_size"] == 2


@pytest.mark.slow
def test_torchrun_shows_a_misspelt_key_once_and_in_its_summary(tmp_path):
    options = f"--nproc-per-node 3 --master-addr 127.0.0.1 --master-port {free_port()}"
    assert torchrun(options, ["demo", "optim.rl=1"], tmp_path / "log").wait(PATIENCE) == 1
    before, summary = (tmp_path / "log").read_text().split("Root Cause")
    assert before.count("error: unknown key") == 1 and "Did you mean 'optim.lr'?" in summary
