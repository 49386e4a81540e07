"""Runs that one training serves, each against the same run trained alone."""

import shutil
import weakref

import pytest

from fastdg.cli import worker
from fastdg.common.errors import Diverged, Paused
from fastdg.config import load_config
from fastdg.engine.trainer import Trainer
from fastdg.progress import hide_progress
from fastdg.recipe.run import train
from fastdg.run.stop import read_stop
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.prepared import prepare
from fastdg.sweep.recipes import Recipe, parse_grid
from tests.support.runs import outcome_of, short_run

TINY = "data.image_size=16 data.backend=torch train.steps=7 optim.lr=0.02"  # the last step has an evaluation of its own


def configs(root, out, settings):
    _, *keys = short_run(root, out)
    return [
        load_config("demo", [*keys, *TINY.split(), *own.split(), f"out={out}/{n}"]) for n, own in enumerate(settings)
    ]


@pytest.fixture
def steps(monkeypatch):
    """Those that have been trained."""
    taken, step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self, batch: taken.append(batch.step) or step(self, batch))
    return taken


def together(runs):
    for number, config in enumerate(runs):
        train(config, hide_progress, twins=runs[number + 1 :])


def assert_as_alone(root, tmp_path, settings):
    for number, config in enumerate(configs(root, tmp_path / "alone", settings)):
        train(config, hide_progress)
        assert outcome_of(tmp_path / f"shared/{number}") == outcome_of(tmp_path / f"alone/{number}")


ONE_SOURCE = "data.sources=[pen] data.target="
BLEND = "method=erm model.tune=last:1 probe.enabled=true wise.enabled=true"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        [f"method=teach_dcaug {ONE_SOURCE}neon", f"method=dcaug_label {ONE_SOURCE}poster"],
        ["method=erm teacher.final=true train.record_target=true", "method=erm train.record_target=true"],
        [f"{BLEND} wise.alpha=0.2", f"{BLEND} wise.alpha=0.9"],
        [f"method=erm train.retrain=true {ONE_SOURCE}{target}" for target in ("collage", "neon")],
    ],
)
def test_twins_train_once_through_a_pause(digits, tmp_path, cache, steps, settings):
    first, *others = runs = configs(digits, tmp_path / "shared", settings)
    with pytest.raises(Paused):
        train(first, hide_progress, twins=others, pause_at=4)
    assert steps == [1, 2, 3, 4]
    together(runs)
    shared = len(steps)
    assert_as_alone(digits, tmp_path, settings)
    assert len(steps) == 3 * shared


@pytest.mark.slow
def test_a_target_with_copies_in_the_source_gets_its_own_training(digits, tmp_path, steps):
    root = shutil.copytree(digits, tmp_path / "data")
    shutil.copy(root / "pen/3/000.jpg", root / "poster/3/copy.jpg")
    settings = [f"method=erm data.copies=identical {ONE_SOURCE}{name}" for name in ("collage", "poster", "neon")]
    together(configs(root, tmp_path / "shared", settings))
    assert len(steps) == 2 * 7
    assert_as_alone(root, tmp_path, settings)


@pytest.mark.slow
def test_a_twin_knows_the_files_that_the_training_skipped(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    for file in sorted(root.glob("pen/*/*"))[::8]:
        content = file.read_bytes()
        file.write_bytes(content[: (at := content.index(b"\xff\xc4") + 5)] + b"\xff" * 16 + content[at + 16 :])
    settings = [f"method=erm data.batch_per_domain=32 {ONE_SOURCE}{name}" for name in ("collage", "poster")]
    together(configs(root, tmp_path / "shared", settings))
    assert outcome_of(tmp_path / "shared/1")["result"]["skipped_files"] > 5
    assert_as_alone(root, tmp_path, settings)


@pytest.mark.slow
def test_a_run_that_stands_elsewhere_is_left_alone_and_twins_diverge_together(digits, tmp_path, steps):
    first, second = configs(digits, tmp_path / "apart", ["method=teach_dcaug", "method=dcaug_label"])
    with pytest.raises(Paused):
        train(second, hide_progress, pause_at=2)
    together([first, second])
    assert steps == [1, 2, *range(1, 8), *range(3, 8)]

    wild = [
        f"method={name} optim.name=sgd optim.lr=1e30 model.feature_scale=null"
        for name in ("teach_dcaug", "dcaug_label")
    ]
    with pytest.raises(Diverged):
        together(configs(digits, tmp_path / "wild", wild))
    assert read_stop(tmp_path / "wild/0") == read_stop(tmp_path / "wild/1") == ("diverged", 2)


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["", "optim.name=sgd optim.lr=1e30 model.feature_scale=null"])
def test_a_worker_frees_a_run_that_is_paused_or_diverges(digits, tmp_path, monkeypatch, settings):
    weights, fit = [], Trainer.fit

    def noted(trainer, *given):
        weights.append(weakref.ref(trainer.learners["label"].model.head.weight))
        fit(trainer, *given)

    monkeypatch.setattr(Trainer, "fit", noted)
    first, twin = configs(digits, tmp_path, [f"method={name} {settings}" for name in ("teach_dcaug", "dcaug_label")])
    assert not worker._finishes(first, [twin], pause_at=2)
    assert [each() for each in weights] == [None]


@pytest.mark.parametrize(
    ("config", "settings", "runs", "trainings"),
    [
        ("demo", "method=erm data.sources=collage,neon,pen,poster", 12, 4),
        ("demo", "method=erm,dcaug_label,teach_dcaug dcaug.lam=0.2,0.8", 20, 12),
        ("demo", "method=erm data.sources=[neon,pen] train.record_target=true", 2, 2),
        ("demo", "method=dcaug_label,teach_dcaug data.target=pen train.profile=true", 2, 2),
    ],
)
def test_which_runs_share_a_training(digits, tmp_path, config, settings, runs, trainings):
    planned = plan_runs(Recipe([config]), parse_grid([f"data.root={digits}", *settings.split()]), None)
    schedule = prepare(planned, tmp_path, dry_run=True).schedule
    tasks = list(schedule.tasks())
    assert (len(schedule.jobs), len(tasks)) == (runs, trainings)
    assert all(task.job.saves_teacher >= twin.saves_teacher for task in tasks for twin in task.twins)


def test_folds_that_differ_only_in_a_key_that_the_method_ignores_are_one(digits, tmp_path):
    root = tmp_path / "VLCS"
    for ours, theirs in zip(sorted(digits.glob("*/")), ("Caltech101", "LabelMe", "SUN09", "VOC2007"), strict=True):
        shutil.copytree(ours, root / theirs)
    runs = plan_runs(Recipe(["vlcs"], trials=2), parse_grid([f"data.root={root}", "method=erm"]), None, True)
    drawn = [run for run in runs if run.trial]
    assert len({run.keys["dcaug.lam"] for run in drawn}) > 1 and len(drawn) == 4 + 6
