"""A user's own operations, reward, loss on both views and callbacks. tests/test_docs.py runs the manual's examples."""

import json
import os
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.engine import capture
from tests.support.jobs import Job, last_state
from tests.support.runs import gradients_seen, make_batch, make_trainer, metrics, python, short_run, train
from tests.support.weights import relative_error
from tests.training.test_ranks import assert_same_job, smooth

CPU = torch.device("cpu")
SMALL = "data.image_size=16 augment.jitter=0"

SOURCE = """
import fastdg, json, torch
import torch.nn.functional as F

def paint(images, magnitudes, level=255):
    return (level * magnitudes).to(torch.uint8).view(-1, 1, 1, 1).expand_as(images)

def even_classes(student, teacher, lam):
    return torch.stack([student.labels % 2, 1 - student.labels % 2]).float()

def agree(weak, wider, labels, student, teacher, weight=1):
    return weight * F.mse_loss(student(wider), teacher(weak))

class Agree:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, weak, wider, labels, student, teacher):
        return {"agreement": agree(weak, wider, labels, student, teacher, self.weight)}

class Notes:
    def __init__(self, run):
        self.path, self.notes = run.folder / "notes.json", [run.keys["train.steps"], len(run.earlier_lines)]

    def __call__(self, line):
        self.notes.append(dict(line))
        line.clear()

    def finish(self, result):
        self.notes.append(result["selected_step"])

    def close(self):
        self.path.write_text(json.dumps(self.notes))

def loss_of(line):
    return line["loss"]

def floats(images, magnitudes):
    return images / 255

def Rotate(images, magnitudes):
    return images

def one_view(student, teacher, lam):
    return student.cross_entropy()[1]

def misspelt(student, teacher, lam):
    return student.logit

def teacher_alone(weak, wider, labels, student, teacher):
    return teacher(weak).mean()

def unreduced(weak, wider, labels, student, teacher):
    return student(weak)

class Learned(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

class Doubling(fastdg.Objective):
    def mix(self, images, batch):
        return torch.cat([images, images]), torch.cat([batch.labels, batch.labels])

class DoublingWithALoss(Doubling):
    def loss(self, features, head, batch):
        return self.risk(features, head, batch)

class ImagesAlone(fastdg.Objective):
    def mix(self, images, batch):
        return images

class Narrowing(fastdg.Objective):
    layers = ["blocks.1"]

    def at_layer(self, z, batch):
        return z[:, :2]

class NoSuper(fastdg.Objective):
    def __init__(self, setup):
        self.weight = 1

class Counting(fastdg.Objective):
    calls = 0

    def loss(self, features, head, batch):
        Counting.calls += 1
        assert Counting.calls == batch.step
        return self.risk(features, head, batch)
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "typo.py").write_text("def f(:")
    return tmp_path / "mine.py"


def test_an_operation_is_drawn_like_the_others_and_gets_its_own_magnitudes():
    keys = f"method=trivial_wider {SMALL} hooks.operations=mine.py:paint hooks.options.level=100"
    _, trainer = make_trainer(CPU, keys)
    _, (stage,) = trainer.views.draw(1, 15_000)
    counts = Counter(stage.ops)
    assert len(counts) == 15 and 900 < counts["paint"] < 1100
    painted = 0
    for number in range(1, 9):
        _, wider = trainer.views(make_batch(number, 16, CPU))
        _, (stage,) = trainer.views.draw(number, len(wider))
        for image, op, magnitude in zip(wider, stage.ops, stage.magnitudes, strict=True):
            if op == "paint":
                assert image.unique().tolist() == [int(100 * magnitude)]
                painted += 1
    assert painted


def test_a_reward_decides_the_choice(device, use_kernels):
    _, trainer = make_trainer(device, f"method=dcaug_label {SMALL} hooks.reward=mine.py:even_classes")
    batch = make_batch(1, 16, device)
    assert trainer.train_step(batch).chose_wider.tolist() == (batch.labels % 2 == 0).tolist()
    assert trainer.kernels == {"select": "torch"}


@pytest.mark.parametrize(("name", "logged"), [("agree", "loss_views"), ("Agree", "loss_agreement")])
@pytest.mark.parametrize("micro_batch", ["null", 4])
@pytest.mark.parametrize("objective", ["erm", "ddaig ddaig.width=4"])  # during its warm-up, DDAIG's risk is ERM's
def test_a_loss_on_both_views_against_the_same_written_by_hand(name, logged, micro_batch, objective):
    keys = f"method=trivial_wider objective.name={objective} {SMALL} teacher.decay=0.5"
    keys += f" hooks.loss=mine.py:{name} hooks.options.weight=3"
    _, trainer = make_trainer(CPU, f"{keys} train.micro_batch={micro_batch}")
    for number in (1, 2):
        trainer.train_step(make_batch(number, 16, CPU))
    student, teacher = trainer.learners["label"].model, trainer.learners["label"].teacher.model
    weak, wider = trainer.views(batch := make_batch(3, 16, CPU))
    term = 3 * F.mse_loss(student(wider), teacher(weak))
    loss = F.cross_entropy(student(wider), batch.labels) + term
    gradients = torch.autograd.grad(loss, list(student.parameters()))

    seen = gradients_seen(trainer.learners["label"])
    found = trainer.train_step(batch).metrics
    assert (found["loss"].item(), found[logged].item()) == pytest.approx((loss.item(), term.item()), rel=1e-4)
    assert relative_error(seen, gradients) < 1e-4


HOOKS = "hooks.operations=mine.py:paint hooks.reward=mine.py:even_classes hooks.loss=mine.py:agree"


@pytest.mark.slow
def test_all_of_them_give_the_same_run_in_two_processes_and_after_a_resume(digits, tmp_path):
    keys = f"{SMALL} {HOOKS} sfa.alpha=false sfa.beta=false optim.name=sgd optim.lr=0.01".replace(
        "mine", f"{tmp_path}/mine"
    )
    for count, out, steps in ((1, "whole", 6), (2, "two", 6), (1, "pieces", 3), (1, "pieces", 6)):
        arguments = [*short_run(digits, tmp_path / out), *keys.split(), f"train.steps={steps}"]
        Job(count, arguments, tmp_path, smooth).succeeds()
    assert_same_job(tmp_path / "two", tmp_path / "whole")
    torch.testing.assert_close(last_state(tmp_path / "pieces"), last_state(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("setting", HOOKS.split())
def test_a_step_with_one_is_not_captured(setting):
    _, trainer = make_trainer(CPU, f"{SMALL} {setting}", cuda_graphs=True)
    assert setting.partition("=")[0] in capture.why_not_capturable(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("objective.name=mine.py:Doubling", "must give back 12 images"),
        ("objective.name=mine.py:Doubling method=erm", "must give back 12 images"),
        ("objective.name=mine.py:DoublingWithALoss sfa.warmup=4", "must give back 12 images"),
        ("objective.name=mine.py:ImagesAlone", "too many values to unpack"),
        ("objective.name=mine.py:Narrowing", "channels"),
        ("objective.name=mine.py:NoSuper", "super().__init__(setup)"),
        ("hooks.operations=mine.py:floats", "uint8 [12, 3, 16, 16], not float32"),
        ("hooks.operations=mine.py:Rotate", "already an operation called Rotate"),
        ("hooks.operations=mine.py:loss_of", "must take (images, magnitudes)"),
        ("hooks.reward=mine.py:one_view", "[2, 12], not float32 [12]"),
        ("hooks.reward=mine.py:misspelt", ": return student.logit"),
        ("hooks.loss=mine.py:teacher_alone", "no gradient"),
        ("hooks.loss=mine.py:unreduced", "must give a scalar"),
        ("hooks.loss=mine.py:Agree", "missing 1 required"),
        ("hooks.loss=mine.py:Learned", "are not trained"),
        ("hooks.loss=typo.py:f", "SyntaxError"),
        ("hooks.loss=agree", "FILE.py:Name"),
        ("hooks.callbacks=mine.py:agree", "must take (line)"),
    ],
)
def test_a_mistake_names_the_plugin_before_anything_is_written(digits, tmp_path, capsys, keys, message):
    assert main(["train", *short_run(digits, tmp_path / "run"), *SMALL.split(), *keys.split()]) == 2
    error = capsys.readouterr().err.partition("error: ")[2]
    assert message in error and keys.split()[0].partition("=")[2] in error
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_trial_step_leaves_no_trace(digits, tmp_path):
    keys = f"{SMALL} model.dropout=0.1 model.name=test_resnet model.freeze_bn=false data.image_size=32"
    train(digits, tmp_path / "erm", keys)
    train(digits, tmp_path / "own", f"{keys} objective.name=mine.py:Counting")
    torch.testing.assert_close(last_state(tmp_path / "own"), last_state(tmp_path / "erm"), atol=0, rtol=0)


def test_an_objective_with_its_own_loss_may_double_the_batch_where_nothing_else_counts_the_rows():
    losses = []
    for name in ("erm", "mine.py:DoublingWithALoss"):
        _, trainer = make_trainer(CPU, f"method=erm {SMALL} objective.name={name}")
        losses.append(trainer.train_step(make_batch(1, 16, CPU)).metrics["loss"].item())
    assert losses[1] == pytest.approx(losses[0])


def test_nothing_that_was_given_is_silently_unused(caplog):
    make_trainer(CPU, "method=erm hooks.reward=mine.py:even_classes hooks.operations=mine.py:paint hooks.options.a=1")
    assert caplog.text.count("has no effect on this run") == 3
    with pytest.raises(ValueError, match=r"no hook takes hooks.options.wieght. They take: weight"):
        make_trainer(CPU, "hooks.loss=mine.py:agree hooks.options.wieght=1")


def test_a_sweep_gives_a_hook_and_its_options_only_to_the_methods_that_use_them(digits, tmp_path, capsys):
    grid = "method=erm,trivial_wider hooks.operations=mine.py:paint hooks.options.level=1,2 data.target=pen"
    assert main(["sweep", "demo", f"data.root={digits}", *grid.split(), f"out={tmp_path}/runs", "--list"]) == 0
    assert capsys.readouterr().out.count("to do") == 3
    assert not load_config("demo", ["method=erm", "hooks.loss=mine.py:agree"]).ignores("teacher.decay")


@pytest.mark.slow
def test_a_report_names_the_hooks_and_does_not_run_them(digits, tmp_path, mine):
    train(digits, tmp_path / "run", f"method=dcaug_label {SMALL} {HOOKS} train.steps=2")
    mine.write_text("raise SystemExit('imported')")
    assert main(["report", "run", "--format", "html"]) == 0
    page = (tmp_path / "run/report.html").read_text()
    assert "hooks.reward=mine.py:even_classes" in page and "Not drawn: a report does not run" in page


def test_a_callback_gets_every_line_and_may_be_added_on_a_resume(digits, tmp_path):
    train(digits, tmp_path / "run", f"method=erm {SMALL} train.steps=2")
    result = train(digits, tmp_path / "run", f"method=erm {SMALL} hooks.callbacks=mine.py:Notes")
    lines = metrics(tmp_path / "run")
    assert len(lines) == 6
    assert json.loads((tmp_path / "run/notes.json").read_text()) == [6, 2, *lines[2:], result["selected_step"]]


def test_a_callback_that_fails_is_named_once_and_costs_no_training(digits, tmp_path, capsys):
    assert train(digits, tmp_path / "run", f"method=erm {SMALL} hooks.callbacks=mine.py:loss_of")["steps"] == 6
    assert capsys.readouterr().err.count("hooks.callbacks=mine.py:loss_of failed with KeyError") == 1


@pytest.mark.slow
def test_weights_and_biases_offline_keeps_one_run_across_a_resume(digits, tmp_path):
    pytest.importorskip("wandb")
    folders = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")}
    environment = os.environ | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for steps in (2, 4):
        keys = f"method=erm {SMALL} train.wandb=true train.steps={steps}".split()
        done = python("-m", "fastdg.train", *short_run(digits, tmp_path / "run"), *keys, env=environment)
        assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    first, second = sorted(tmp_path.glob("run/wandb/offline-run-*/run-*.wandb"))
    assert first.name == second.name
    losses = [repr(line["loss"]).encode() for line in metrics(tmp_path / "run") if "loss" in line]
    assert [[loss in file.read_bytes() for loss in losses] for file in (first, second)] == [
        [True, False],
        [False, True],
    ]
    assert b"optim.lr" in first.read_bytes() and b"target_accuracy" in second.read_bytes()


def test_weights_and_biases_is_asked_for_before_anything_is_written(digits, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(["train", *short_run(digits, tmp_path / "run"), "train.wandb=true"]) == 2
    assert 'pip install ".[wandb]"' in capsys.readouterr().err and not (tmp_path / "run").exists()
