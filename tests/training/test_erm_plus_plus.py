"""ERM++ in whole runs. tests/methods/test_domainbed.py has its steps against its authors' code."""

import signal

import pytest
import torch
from safetensors.torch import load_file

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.engine import capture
from fastdg.engine.selection import Selection
from fastdg.engine.trainer import Trainer
from fastdg.recipe.advice import advise
from fastdg.run import Run
from tests.support.graphs import Taping
from tests.support.runs import make_batch, make_trainer, short_run, train

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
KEYS = "method=erm++ model.name=test_resnet train.head_warmup=1 erm_plus_plus.average_from=3"
RUN = f"{KEYS} train.steps=40 train.eval_every=1 data.backend=torch data.holdout=0.1 optim.lr=0.1"


def test_retraining_repeats_the_rates_of_the_first_run_and_both_resume(digits, tmp_path, monkeypatch):
    launch, rates, stops = Trainer.launch, [], []

    def noting(self, images, plan, replay):
        rates.append(plan.rates[0].item())
        if len(rates) in stops:
            signal.raise_signal(signal.SIGTERM)
        return launch(self, images, plan, replay)

    monkeypatch.setattr(Trainer, "launch", noting)
    monkeypatch.setattr(Selection, "is_beaten_by", lambda *_: True)  # so that retraining goes past the plateaus
    result = train(digits, tmp_path / "whole", RUN)
    lines = [line for line in Run(tmp_path / "whole/before-retraining").metrics if "val_loss" in line]
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.1), []
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    for line in lines:
        expected.append(optimizer.param_groups[0]["lr"])
        plateau.step(line["val_loss"])
    assert len(lines) < 40 and (expected[-1], optimizer.param_groups[0]["lr"]) == pytest.approx((1e-3, 1e-4))
    selected = result["selected_step"]
    assert result["retrained"] and selected == len(lines) - 1
    assert rates == pytest.approx(expected + expected[:selected])

    stops += [len(rates) + len(lines) - 1, 2 * len(rates) - 1]
    statuses = [main(["train", *short_run(digits, tmp_path / "pieces"), *RUN.split()]) for _ in range(3)]
    assert [status == 0 for status in statuses] == [False, False, True]
    whole, pieces = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "pieces"))
    torch.testing.assert_close(pieces, whole, atol=0, rtol=0)


def test_a_replay_averages_as_the_step_does(monkeypatch):
    monkeypatch.setattr(capture, "Recorder", Taping)
    captured, plain = (make_trainer(CPU, KEYS, cuda_graphs=True)[1] for _ in range(2))
    capture.capture(captured, range(1, 6))
    assert len(captured.graphs) == 2
    for trainer in (captured, plain):
        for number in range(1, 6):
            trainer.train_step(make_batch(number, 32, CPU))
    torch.testing.assert_close(captured.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("steps", [599, 600])
def test_a_run_that_ends_before_the_average_begins_is_told(steps, caplog):
    advise(load_config("rotated_mnist", ["method=erm++", f"train.steps={steps}"]))
    assert ("nothing is averaged" in caplog.text) == (steps < 600)
