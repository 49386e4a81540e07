"""A baseline and an add-on are one file each, as docs/development.md says."""

import os
import shutil
from functools import partial

import pytest
import torch

from fastdg.config.fields import Needs
from fastdg.engine.capture import why_not_capturable
from fastdg.methods.addons import miro, sam
from tests.support.jobs import Job, last_state
from tests.support.runs import CHECKOUT, make_trainer, metrics, python, short_run

BASELINE = """
from fastdg.config.fields import Needs, at_least
from fastdg.methods.objective import Objective

class Spread(Objective):
    class Keys:
        lam: float = at_least(0, default=1.0)

    needs: Needs = Needs(sampling="by_domain")
    presets: dict = {"spread": {"optim.beta1": 0.0123}}

    def loss(self, features, head, batch):
        spread = batch.by_domain(features).mean(dim=1).var(dim=0).mean()
        return {"risk": self.risk(features, head, batch), "penalty": self.hparams.lam * spread}
"""
ADDON = """
from fastdg.config.fields import Needs, at_least
from fastdg.methods.addon import Addon

class Lift(Addon):
    class Keys:
        weight: float = at_least(0, default=0.0)

    needs = Needs(images_per_domain=2)

    def loss(self, tapped, pretrained):
        return -self.hparams.weight * self.model.head.bias.sum()
"""


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_two_new_files_are_two_new_methods(digits, tmp_path):
    shutil.copytree(CHECKOUT / "fastdg", tmp_path / "fastdg")
    (tmp_path / "fastdg/methods/baselines/spread.py").write_text(BASELINE)
    (tmp_path / "fastdg/methods/addons/lift.py").write_text(ADDON)

    def train(keys):
        keys = f"method=spread lift.weight=100 optim.name=sgd train.steps=1 data.backend=torch {keys}".split()
        command = "-m", "fastdg", "train", *short_run(digits, tmp_path / "run"), *keys
        return python(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})

    assert "spread needs a step's images by domain" in train("data.sampling=images").stderr
    assert "lift needs 2 images of each domain" in train("data.batch_per_domain=1").stderr
    assert train("train.micro_batch=5").returncode == 0
    line = metrics(tmp_path / "run")[0]
    assert line["loss"] == pytest.approx(line["loss_risk"] + line["loss_penalty"] + line["loss_lift"], abs=1e-4)
    # The cross-entropy's gradients of the biases add up to zero.
    momentum = last_state(tmp_path / "run")["label/optimizer/head.bias/momentum_buffer"]
    assert momentum.mean().item() == pytest.approx(-100, rel=1e-3)
    assert "0.0123" in (tmp_path / "run/config.yaml").read_text()


def test_an_addon_can_say_that_no_graph_holds_it(monkeypatch):
    monkeypatch.setattr(sam.SAM, "needs", Needs(same_work=False), raising=False)
    assert "the draws of sam" in why_not_capturable(make_trainer(torch.device("cpu"), "method=sam")[1])


def with_other_first_weights(factor, rank):
    miro.FIRST_VARIANCE *= factor**rank


@pytest.mark.slow
def test_every_process_starts_from_the_first_ones_weights_of_an_addon(digits, tmp_path):
    keys = ["method=miro", "train.steps=1", "data.image_size=16", "data.backend=torch"]
    for factor in (1, 2):
        arguments = short_run(digits, tmp_path / str(factor)) + keys
        Job(2, arguments, tmp_path, partial(with_other_first_weights, factor)).succeeds()
    torch.testing.assert_close(last_state(tmp_path / "2"), last_state(tmp_path / "1"), atol=0, rtol=0)
