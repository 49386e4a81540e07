"""A user's own objective."""

import sys

import pytest
import torch

from fastdg.cli import main
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.methods.lookup import build_objective
from fastdg.methods.objective import Setup
from fastdg.report.probe import Probe
from fastdg.report.runs import find_runs
from tests.support.jobs import Job, last_state
from tests.support.runs import make_batch, make_trainer, short_run, train

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
import fastdg, torch
from beside_mine import ONE

@dataclass
class Note:
    text: str

class Mine(fastdg.Objective):
    def __init__(self, setup, a=1, b=1, c=1, d=1):
        super().__init__(setup)
        self.options, self.late = (a, b, c, d), torch.nn.Parameter(torch.ones(()))

    def loss(self, features, head, batch):
        terms = {"risk": self.risk(features, head, batch)}
        return terms | {"late": self.late * ONE} if batch.step > 1 else terms

class Unreduced(fastdg.Objective):
    def loss(self, features, head, batch):
        return head(features)

class Nowhere(fastdg.Objective):
    def at_layer(self, z, batch):
        return 2 * z

class Zero(fastdg.Objective):
    def risk(self, features, head, batch):
        return 0 * features.sum()

class Declared(fastdg.Objective):
    class Keys:
        gamma: float = 1.0
        steps: int = 3

    needs = fastdg.Needs(domains=2, one_label=True)

class Gain(fastdg.Objective):
    def __init__(self, setup):
        super().__init__(setup)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def mix(self, images, batch):
        return self.gain * images / 255, batch.labels
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "beside_mine.py").write_text("ONE = 1")
    (tmp_path / "broken.py").write_text("import nothing_like_this")
    return tmp_path / "mine.py"


def build(*keys, source="demo"):
    return build_objective(load_config(source, keys), Setup(4, 2, 2, 2))


def test_options_get_their_types_from_a_file_and_from_the_command_line(tmp_path):
    (tmp_path / "c.yaml").write_text("objective: {name: 'mine.py:Mine', options: {a: 5e-5, b: True}}")
    options = build("objective.options.c=3", "objective.options.d=soft", source="c.yaml").options
    assert [(value, type(value)) for value in options] == [(5e-5, float), (True, bool), (3, int), ("soft", str)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("mine.py:Mien", "Did you mean 'Mine'"),
        ("mine.py:Note", "no subclass of fastdg.Objective"),
        ("mine.py", "Write mine.py:Name"),
        ("other.py:Mine", "not a file"),
        ("no.such.module:Mine", "is not found"),
        ("mine.py:Mine objective.options.e=1", "Its options are: a, b, c, d"),
        ("mine.py:Declared objective.options.gama=1", "Did you mean 'gamma'"),
        ("mine.py:Declared objective.options.steps=many", "objective.options.steps must be a whole number"),
        ("mine.py:Declared data.multilabel=true sfa.adaptive=false", "Declared needs one class for each image"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(UserError, match=message):
        build(*f"objective.name={keys}".split())


def test_a_plugin_declares_its_keys_and_needs_as_a_baseline_does():
    hparams = build("objective.name=mine.py:Declared", "objective.options.gamma=2").hparams
    assert (hparams.gamma, type(hparams.gamma), hparams.steps) == (2, float, 3)
    with pytest.raises(UserError, match="needs 2 and there is 1"):
        build_objective(load_config("demo", ["objective.name=mine.py:Declared"]), Setup(4, 2, 1, 2))


def test_an_error_in_the_users_code_is_shown_with_its_place():
    with pytest.raises(UserError, match=r"(?s)broken.Mine failed with ModuleNotFoundError.*broken.py, line 1: import"):
        build("objective.name=broken.Mine")


def step_with(keys):
    cpu = torch.device("cpu")
    _, trainer = make_trainer(cpu, f"method=erm {keys}")
    return trainer.train_step(make_batch(1, 32, cpu)).metrics["loss"], trainer.learners["label"].objective


def test_no_part_of_it_is_silently_unused(caplog):
    for name, message in (("Unreduced", "must give a scalar"), ("Nowhere", "neither would act")):
        with pytest.raises(UserError, match=message):
            step_with(f"objective.name=mine.py:{name}")
    assert step_with("objective.name=mine.py:Zero")[0] == 0
    assert step_with("objective.name=mine.py:Gain train.micro_batch=4")[1].gain != 1
    step_with("objective.name=coral objective.options.gamma=2")
    assert "has no effect on coral" in caplog.text


@pytest.mark.slow
def test_a_parameter_that_only_some_steps_use_trains_in_two_processes(digits, tmp_path, mine):
    keys = f"method=erm objective.name={mine}:Mine optim.name=sgd optim.momentum=0 optim.lr=0.01"
    Job(2, short_run(digits, tmp_path / "run") + keys.split(), tmp_path).succeeds()
    assert last_state(tmp_path / "run")["label/objective/late"].item() == pytest.approx(1 - 5 * 0.01)


def test_a_report_names_the_objective_and_does_not_import_it(digits, tmp_path, mine, capsys):

    train(digits, tmp_path / "run", "objective.name=mine.py:Mine train.steps=2")
    mine.write_text("raise SystemExit('imported')")
    assert main(
        ["report", "run"]
    ) == 0 and "teach_dcaug_sfa, objective.name=mine.py:Mine" in capsys.readouterr().out.replace("\\", "")
    assert Probe(*find_runs(tmp_path / "run")).dcaug
