"""`auto` plans again as it goes. The runs are real, on a clock that only their work advances."""

from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from fastdg.cli import main
from fastdg.common.errors import Paused
from fastdg.engine.trainer import Trainer
from fastdg.evaluation.features import StoredFeatures
from fastdg.recipe import auto, job
from fastdg.recipe.auto import for_device, pace
from fastdg.recipe.auto.budget import Costs
from fastdg.recipe.judge import Judge
from fastdg.run import Run
from tests.support.jobs import last_state

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache")]

BUDGET = 600
KEYS = "model.name=test_vit data.image_size=16 train.device=cpu train.precision=fp32 data.backend=torch"
KEYS += " augment.flip=0 augment.jitter=0 augment.gray=0 augment.exclude=null data.copies=identical"


@pytest.fixture
def device_with(monkeypatch):
    """Gives a clock. From `slows_at` seconds on, all work takes `factor` times as long as it was planned to."""

    def make(image, step=10, slows_at=0, factor=1):
        clock = SimpleNamespace(now=0.0)

        def spend(seconds):
            clock.now += seconds * (factor if clock.now >= slows_at else 1)

        def taking(owner, name, seconds):
            method = getattr(owner, name)
            monkeypatch.setattr(owner, name, wraps(method)(lambda *a: spend(seconds(*a)) or method(*a)))

        for module in (auto, for_device, pace, job):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
        monkeypatch.setattr(for_device, "measure_costs", lambda *_: Costs(80 * image + 5, image, step, 5))
        taking(StoredFeatures, "_add", lambda _, loaded: image * len(loaded.images))
        taking(Trainer, "train_step", lambda *_: step)
        for name in ("validate", "calibrate"):
            taking(Judge, name, lambda judge: 0 if judge._backbone else 5)
        return clock

    return make


@pytest.fixture
def trained(digits, vit_weights, tmp_path):
    def train(keys="", out="run", status=0):
        command = ["train", "auto", f"data.root={digits}", f"model.pretrained={vit_weights}", *f"{KEYS} {keys}".split()]
        assert main([*command, f"out={tmp_path / out}"]) == status
        return Run(tmp_path / out)

    return train


def assert_same_model(run, other):
    ours, theirs = (load_file(each.path / "model.safetensors") for each in (run, other))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    torch.testing.assert_close(last_state(run.path), last_state(other.path), atol=0, rtol=0)


def repeated(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    assert main(["train", str(run.path / "config.yaml"), f"out={tmp_path / 'again'}"]) == 0
    return Run(tmp_path / "again")


def test_a_probe_takes_fewer_images_when_the_device_slows_down(device_with, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "GOOD_PROBE", 0)
    clock = device_with(image=0.75, slows_at=150, factor=2)
    run = trained()
    assert 0.9 * BUDGET < clock.now <= BUDGET
    assert (run.keys["probe.views"], run.keys["train.steps"]) == (1, 0) and 150 < run.keys["probe.images"] < 250
    assert_same_model(run, repeated(run, tmp_path, monkeypatch))


@pytest.mark.parametrize(("slows_at", "is_cut_short"), [(0, False), (300, True)])
def test_tuning_ends_in_time(device_with, trained, tmp_path, monkeypatch, slows_at, is_cut_short):
    clock = device_with(image=0.02, slows_at=slows_at, factor=2)
    run = trained("train.select_by=loss")
    assert 0.9 * BUDGET < clock.now <= BUDGET and bool(run.keys["train.stop_at"]) == is_cut_short
    assert run.metrics[-1]["step"] == (run.keys["train.stop_at"] or run.keys["train.steps"]) > 10
    assert_same_model(run, repeated(run, tmp_path, monkeypatch))

    (run.path / "result.json").unlink()
    before = clock.now
    assert_same_model(trained("train.select_by=loss"), Run(tmp_path / "again"))
    assert clock.now - before < 40  # it resumed after its last step


def test_a_stopped_run_resumes_with_its_latest_plan(device_with, trained, tmp_path, monkeypatch):
    device_with(image=0.02, factor=2)
    train_step = Trainer.train_step

    def until_step_5(trainer, batch):
        if batch.step == 5:
            raise Paused
        return train_step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(Paused):
        patch.setattr(Trainer, "train_step", until_step_5)
        trained("data.target=pen train.select_by=loss")
    run = trained("data.target=pen train.select_by=loss")
    again = repeated(run, tmp_path, monkeypatch)
    assert_same_model(run, again)
    assert run.keys["train.steps"] < 30 and run.result["plain_probe"] == again.result["plain_probe"]


def test_steps_that_were_given_are_all_taken(device_with, trained):
    device_with(image=0.02, slows_at=100, factor=10)
    run = trained("train.steps=12")
    assert run.metrics[-1]["step"] == 12 and run.keys["train.stop_at"] is None


def test_a_warm_cache_saves_time_and_changes_nothing(device_with, trained, monkeypatch):
    monkeypatch.setattr(pace, "GOOD_PROBE", 0)
    clock = device_with(image=1.5)
    cold, seconds = trained(out="cold"), clock.now
    warm = trained(out="warm")
    assert clock.now == seconds and warm.keys["probe.images"] == cold.keys["probe.images"] < 320
    assert_same_model(cold, warm)


@pytest.mark.parametrize(
    ("good", "keys", "tunes"),
    [
        (0, "", False),
        (0, "train.minutes=null", False),
        (1.01, "", True),
        (0, "model.tune=last:2", True),
        (0, "method=erm", True),
        (0, "wise.enabled=true", True),
        (0, "optim.lr=1e-4", True),
    ],
)
def test_a_good_probe_is_tuned_only_on_request(device_with, trained, monkeypatch, good, keys, tunes):
    monkeypatch.setattr(pace, "GOOD_PROBE", good)
    device_with(image=0.01, step=40)
    assert bool(trained(f"probe.views=1 {keys}").result["steps"]) == tunes


def test_a_poor_probe_stops_at_enough_images_and_a_good_one_goes_on(device_with, trained, monkeypatch):
    monkeypatch.setattr(for_device, "ENOUGH_PER_CLASS", 8)
    device_with(image=0.01, step=40)
    assert trained(out="poor").keys["probe.images"] == 96  # whole batches
    monkeypatch.setattr(pace, "GOOD_PROBE", 0)
    assert trained(out="good").keys["probe.images"] is None
