"""The job is the same job at any number of processes, and at any micro-batch."""

import json
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from fastdg.cli import main
from fastdg.data import index
from fastdg.engine.trainer import Trainer
from fastdg.methods import sfa
from fastdg.methods.sfa import ClassCovariance
from fastdg.models import backbones, small
from fastdg.recipe import inputs
from tests.support.jobs import Job, last_state, untimed_metrics
from tests.support.runs import short_run
from tests.support.weights import relative_error

pytestmark = pytest.mark.slow

# SGD, because Adam magnifies the rounding of a gradient that is nearly zero.
EXACT = "sfa.alpha=false sfa.beta=false dcaug.lam=0.2 optim.name=sgd optim.lr=0.01 augment.crop=true augment.flip=0.5"
RESNET = "model.name=test_resnet model.pretrained={weights} dcaug.domain_model=digits_cnn dcaug.domain_pretrained=false"
# Batches of 20 and of 9 do not divide evenly among 3 and 2 ranks.
# Each λ leaves no choice so near a tie that rounding could turn it.
CASES = {
    "teach_dcaug_sfa": "data.target=null data.batch_per_domain=5 data.backend=torch data.image_size=16",
    "domain classifier": f"dcaug.reward=mixed_ema dcaug.domain_lr=1e-5 data.batch_per_domain=3 {RESNET}",
    "live batch norm": f"model.freeze_bn=false data.target=null data.batch_per_domain=5 {RESNET}",
    "live, timm's own": "model.freeze_bn=false model.name=test_efficientnet data.image_size=64 optim.lr=1e-4",
    "one choice a batch": "dcaug.per_sample=false dcaug.lam=0.4 sfa.covariance_of=noisy data.image_size=16",
    "a probe, then adapters": "model.name=test_vit model.tune=lora:2 probe.enabled=true probe.l2=0.1 wise.enabled=true",
    "balanced, padded": "data.balance=classes train.select_by=macro_f1 data.image_size=[16,24] data.fit=pad",
    "sagm and miro": "sam.kind=sagm miro.enabled=true model.tune=last:2 objective.name=coral data.image_size=16",
}


def smooth(rank):
    """Rounding can flip a ReLU or a max-pool, and move a gradient by 1%. Without kinks, the bound can be tight."""
    nn.ReLU.forward = lambda relu, x: F.silu(x, relu.inplace)
    nn.MaxPool2d.forward = lambda pool, x: F.avg_pool2d(x, pool.kernel_size, pool.stride, pool.padding)


def by_part(state):
    parts = {}
    for name, value in state.items():
        task, part, rest = name.split("/", 2) if name.count("/") > 1 else ("label", *name.split("/"))
        kind = "statistics" if "running_" in rest else rest.rpartition("/")[2] if part == "optimizer" else ""
        parts.setdefault(f"{task} {part} {rest if part == 'sfa' else kind}", []).append(value.double())
    return parts


def assert_same_job(ours, theirs):
    states = by_part(last_state(ours)), by_part(last_state(theirs))
    assert states[0].keys() == states[1].keys()
    for part, expected in states[1].items():
        if any(value.any() for value in expected):
            assert relative_error(states[0][part], expected) < (1e-3 if "optimizer" in part else 1e-4), part
    for line, expected in zip(untimed_metrics(ours), untimed_metrics(theirs), strict=True):
        assert all(line.pop(key, 0) == expected.pop(key, 0) for key in ("val_by_domain", "wider_by_domain"))
        assert line == pytest.approx(expected, rel=1e-4)
    results = [json.loads((out / "result.json").read_text()) for out in (ours, theirs)]
    assert all(
        results[0][key] == results[1][key]
        for key in ("selected_step", "val_accuracy", "target_by_class", "wider_by_operation")
    )


@pytest.mark.parametrize("case", CASES)
def test_any_number_of_processes_and_any_micro_batch_give_the_same_run(digits, weights, tmp_path, case):
    settings = f"{EXACT} {CASES[case]}".format(weights=weights)
    ways = [(1, ""), (3, "")] + (
        [(2, "")] if "live" in case else [(1, "train.micro_batch=2"), (2, "train.micro_batch=4")]
    )
    for number, (count, more) in enumerate(ways):
        out = tmp_path / str(number)
        Job(count, short_run(digits, out) + f"{settings} {more}".split(), tmp_path, smooth).succeeds()
        assert_same_job(out, tmp_path / "0")
        assert json.loads((out / "result.json").read_text())["world_size"] == count
    assert 0 < sum(line.get("wider_fraction", 0) for line in untimed_metrics(tmp_path / "0")) < 3


def test_fp16_overflows_no_sooner_in_a_larger_job(digits, tmp_path):
    settings = "method=erm data.batch_per_domain=2 data.image_size=16 train.precision=fp16 optim.name=sgd optim.lr=0.01"
    for count in (1, 3):
        Job(count, short_run(digits, tmp_path / str(count)) + settings.split(), tmp_path).succeeds()
    alone, together = (last_state(tmp_path / count) for count in "13")
    assert together["loss_scale/scale"] >= alone["loss_scale/scale"]
    assert relative_error(*([state["label/model/head.weight"]] for state in (together, alone))) < 0.01


def test_a_run_resumes_at_another_number_of_processes(digits, tmp_path):
    def arguments(out, *more):
        return [*short_run(digits, tmp_path / out), *EXACT.split(), "sfa.update_every=3", "data.image_size=16", *more]

    Job(1, arguments("whole", "train.steps=8"), tmp_path, smooth).succeeds()
    for count, more in ((2, "train.steps=3"), (3, "train.steps=5"), (1, "train.steps=8 train.micro_batch=5")):
        job = Job(count, arguments("pieces", *more.split()), tmp_path, smooth).succeeds()
    assert "after step 5" in job.stderr()
    assert_same_job(tmp_path / "pieces", tmp_path / "whole")


def watch(folder, rank):
    """Notes what this rank reads, draws and ends with, and changes none of it."""

    def note(owner, name, what):
        function = getattr(owner, name)

        def noting(*arguments, **options):
            result = function(*arguments, **options)
            with (folder / f"{rank}.{name}").open("a") as file:
                print(json.dumps(what(result, *arguments)), file=file)
            return result

        setattr(owner, name, noting)

    note(index, "open_rgb", lambda _, path, *how: path)
    note(inputs, "build_index", lambda *_: 0)
    note(backbones, "_read_weights", lambda *_: 0)
    note(sfa, "unit_noise", lambda drawn, *_: drawn.flatten()[:3].tolist())
    sample = ClassCovariance.sample
    note(ClassCovariance, "sample", lambda _, own, __, epsilon: sample(own, torch.arange(10), epsilon).sum(1).tolist())
    save = Trainer.save

    def saving(self, output):
        state = self.state_dict()
        save_file({name: value.contiguous().clone() for name, value in state.items()}, folder / f"{rank}.state")
        save(self, output)

    Trainer.save = saving


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_what_the_ranks_share_and_what_each_does_alone(digits, weights, tmp_path, precision):
    settings = f"{RESNET} dcaug.reward=mixed_ema model.freeze_bn=false model.dropout=0.1 data.backend=torch"
    settings += f" train.precision={precision} train.steps=4 train.eval_every=4 data.holdout=0.11"
    arguments = short_run(digits, tmp_path / "run") + settings.format(weights=weights).split()
    job = Job(3, arguments, tmp_path, partial(watch, tmp_path)).succeeds()

    def noted(name):
        files = [tmp_path / f"{rank}.{name}" for rank in range(3)]
        return [list(map(json.loads, file.read_text().splitlines())) if file.exists() else [] for file in files]

    states = [load_file(tmp_path / f"{rank}.state") for rank in range(3)]
    assert {name.rpartition("/")[0] for name in states[0]} >= {"label/teacher", "domain/teacher", "label/sfa"}
    assert ("loss_scale/scale" in states[0]) == (precision == "fp16")
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], atol=0, rtol=0)

    assert len({tuple(draws[0]) for draws in noted("unit_noise")}) == 3
    first, *others = (draws[-1] for draws in noted("sample"))  # the last step's ξ, for every class
    assert any(first) and others == [first, first]

    assert noted("build_index") == noted("_read_weights") == [[0], [], []]
    assert "source validation" in job.stdout(0) and not any(job.stdout(rank) + job.stderr(rank) for rank in (1, 2))
    # 4 steps of 12 images, 3 × 11 to validate and 89 in the target
    assert [len(files) for files in noted("open_rgb")] == [16 + 11 + 30, 16 + 11 + 30, 16 + 11 + 29]
    in_target = Counter(file for files in noted("open_rgb") for file in files if "/collage/" in file)
    assert len(in_target) == 89 and set(in_target.values()) == {1}


def test_a_rank_may_have_nothing_to_evaluate(digits, tmp_path):
    root = tmp_path / "data"
    for kind in "01":
        shutil.copytree(digits / "pen" / kind, root / "pen" / kind)
    for count in (1, 3):
        arguments = [*short_run(root, tmp_path / str(count)), *EXACT.split(), "data.target=null", "data.holdout=0.1"]
        Job(count, arguments, tmp_path, smooth).succeeds()
    assert_same_job(tmp_path / "3", tmp_path / "1")


def with_an_unused_parameter(rank):
    build = small.DigitsCNN.__init__
    small.DigitsCNN.__init__ = lambda self: build(self) or setattr(self, "spare", nn.Parameter(torch.ones(1)))


def test_a_parameter_that_the_backbone_does_not_use(digits, tmp_path):
    Job(2, short_run(digits, tmp_path / "run"), tmp_path, with_an_unused_parameter).succeeds()
    assert last_state(tmp_path / "run")["label/model/backbone.spare"] == 1


def test_micro_batches_are_refused_where_they_would_change_the_result(digits, tmp_path, capsys):
    arguments = ["train", *short_run(digits, tmp_path), "model.name=test_resnet", "model.freeze_bn=false"]
    assert main([*arguments, "train.micro_batch=11"]) == 2 and "would change the result" in capsys.readouterr().err
    assert main([*arguments, "train.micro_batch=12"]) == 0


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("more", ["train.micro_batch=4", "model.freeze_bn=false", "train.precision=fp16"])
def test_two_gpus_over_nccl(digits, weights, tmp_path, more):
    settings = f"{RESNET} dcaug.reward=mixed_ema train.device=cuda train.compile=auto {more}".format(weights=weights)
    arguments = short_run(digits, tmp_path / "run") + settings.split()
    Job(2, arguments, tmp_path, partial(watch, tmp_path)).succeeds()
    torch.testing.assert_close(*(load_file(tmp_path / f"{rank}.state") for rank in (0, 1)), atol=0, rtol=0)
