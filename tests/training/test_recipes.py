"""SWAD and ERM++'s ingredients, in whole runs."""

import json
import math
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from fastdg.cli import main
from fastdg.data.loading.sampling import Sampler
from fastdg.engine.trainer import Trainer
from fastdg.run.run_folder import RunFolder
from tests.support.jobs import last_state
from tests.support.runs import make_batch, make_trainer, metrics, short_run, train

CPU = torch.device("cpu")
SMALL = "data.image_size=16 augment.jitter=0"
STOPS = f"method=swad {SMALL} swad.patience=2 swad.ratio=1 optim.lr=0.003 train.steps=40"


@pytest.fixture
def weights_after(monkeypatch):
    """The head's weights after each step."""
    seen, take_step = {}, Trainer.train_step

    def noting(self, batch):
        logged = take_step(self, batch)
        seen[batch.step] = self.learners["label"].model.head.weight.detach().clone()
        return logged

    monkeypatch.setattr(Trainer, "train_step", noting)
    return seen


def evaluated(run, capsys):
    capsys.readouterr()
    assert main(["evaluate", str(run), "--json"]) == 0
    return {name: scores["accuracy"] for name, scores in json.loads(capsys.readouterr().out)["sets"].items()}


@pytest.mark.slow
def test_swad_saves_the_mean_of_every_step_in_its_valley_and_stops(digits, tmp_path, weights_after, capsys):
    result = train(digits, tmp_path, STOPS)
    first, last = result["averaged_steps"]
    assert max(weights_after) == last + 4 < 40 and "SWAD stopped" in capsys.readouterr().err
    mean = torch.stack([weights_after[trainer] for trainer in range(first, last + 1)]).mean(dim=0)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors")["fc.weight"], mean)
    assert evaluated(tmp_path, capsys) == {
        "source validation": result["val_accuracy"],
        "target": result["target_accuracy"],
    }

    lines = metrics(tmp_path)
    assert train(digits, tmp_path, f"{STOPS} train.steps=50")["averaged_steps"] == [first, last]
    assert metrics(tmp_path) == lines


def test_swad_says_when_it_has_found_no_valley(digits, tmp_path, capsys):
    assert train(digits, tmp_path, f"method=swad {SMALL} train.steps=3")["averaged_steps"] == [3, 3]
    assert "SWAD found no valley" in capsys.readouterr().err


def test_the_backbone_waits_for_the_heads_warm_up():
    _, trainer = make_trainer(CPU, f"method=sfa_s sfa.warmup=0 {SMALL} train.head_warmup=2 optim.weight_decay=0.1")
    model, moved = trainer.learners["label"].model, []
    watched = model.head.weight, next(model.backbone.parameters())
    for number in (1, 2, 3):
        before = [weight.clone() for weight in watched]
        trainer.train_step(make_batch(number, 16, CPU))
        moved.append([not same for same in map(torch.equal, before, watched)])
    assert moved == [[True, False], [True, False], [True, True]]


def test_the_rate_warms_up_and_follows_a_cosine():
    keys = "optim.schedule=cosine optim.warmup=2 train.steps=6 optim.lr=0.01 optim.backbone_lr_scale=0.5"
    _, trainer = make_trainer(CPU, f"method=erm {SMALL} {keys}")
    for number, factor in enumerate([0.5, 1, 1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4], start=1):
        trainer.train_step(make_batch(number, 16, CPU))
        rates = [float(group["lr"]) for group in trainer.learners["label"].optimizer.param_groups]
        assert rates == pytest.approx([0.005 * factor, 0.01 * factor])


def test_a_run_on_a_schedule_cannot_be_given_more_steps(digits, tmp_path, capsys):
    keys = f"method=erm {SMALL} optim.schedule=cosine"
    train(digits, tmp_path, f"{keys} train.steps=2")
    assert main(["train", *short_run(digits, tmp_path), *keys.split()]) == 2
    assert "with optim.schedule=cosine, all its steps depend on train.steps=2" in capsys.readouterr().err


@pytest.mark.slow
def test_retraining_takes_the_selected_steps_again_with_the_validation_images(digits, tmp_path, monkeypatch, capsys):
    pools, plan = [], Sampler.request
    monkeypatch.setattr(Sampler, "request", lambda self, step: pools.append(self.pools) or plan(self, step))
    keys, run = f"method=erm {SMALL} train.retrain=true", tmp_path / "run"
    result = train(digits, run, keys)
    earlier = json.loads((run / "before-retraining/result.json").read_text())
    assert all(result[key] == earlier[key] for key in ("selected_step", "val_accuracy", "sources"))
    assert [sum(len(pool.rows) for pool in own) for own in pools] == [240] * 6 + [300] * result["selected_step"]
    assert last_state(run)["label/optimizer/head.bias/step"] == result["selected_step"]
    assert torch.equal(load_file(run / "model.safetensors")["fc.weight"], last_state(run)["label/model/head.weight"])
    assert not any("val_accuracy" in line for line in metrics(run))
    assert evaluated(run, capsys) == {"target": result["target_accuracy"]}

    # As if it had been killed between its two halves.
    shutil.copytree(run / "before-retraining", tmp_path / "killed/before-retraining")
    assert main(["report", str(tmp_path / "killed")]) == 2
    train(digits, tmp_path / "killed", keys)
    torch.testing.assert_close(last_state(tmp_path / "killed"), last_state(run), atol=0, rtol=0)
    assert len(pools) == 6 + 2 * result["selected_step"]


@pytest.mark.slow
def test_a_signal_between_the_two_halves_stops_the_second(digits, tmp_path, monkeypatch):
    finish, keys = RunFolder.finish, f"method=erm {SMALL} train.retrain=true"
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", lambda *args: signal.raise_signal(signal.SIGTERM) or finish(*args))
        assert main(["train", *short_run(digits, tmp_path / "stopped"), *keys.split()]) == 128 + signal.SIGTERM
    for run in ("stopped", "whole"):
        train(digits, tmp_path / run, keys)
    torch.testing.assert_close(last_state(tmp_path / "stopped"), last_state(tmp_path / "whole"), atol=0, rtol=0)
