"""A student learns its teacher's answers on the very views that the teacher saw."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fastdg
from fastdg.api import student_keys
from fastdg.augment.views import Views
from fastdg.common.errors import Paused
from fastdg.config import load_config
from fastdg.config.python_values import as_arguments
from fastdg.data.loading.loader import Loader
from fastdg.evaluation.features import StoredFeatures
from fastdg.progress import hide_progress
from fastdg.recipe.inputs import find_inputs
from fastdg.recipe.run import train
from fastdg.runtime.device import Runtime
from fastdg.runtime.ranks import ALONE
from tests.support.runs import python
from tests.support.using import evaluated, printed, refused

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache")]

HOW = {"train.device": "cpu", "train.precision": "fp32", "data.backend": "torch", "train.minutes": None}
STUDENT = HOW | {"model.name": "test_resnet", "model.pretrained": False, "train.steps": 6, "data.batch_per_domain": 8}


@pytest.fixture
def teacher(digits, vit_weights, tmp_path):
    keys = {"model.name": "test_vit", "model.pretrained": vit_weights, "data.image_size": 32, "data.target": "pen"}
    keys |= {"model.tune": "head", "probe.views": 1, "data.copies": "identical", "seed": 3}
    keys |= {"data.sources": ["neon", "poster"]}
    return fastdg.fit("auto", HOW | keys, data=digits, out=tmp_path / "teacher", progress=False)


def config_of(teacher, unlabelled, out, **keys):
    return load_config("distill", as_arguments(student_keys(teacher, unlabelled) | STUDENT | keys | {"out": out}))


def test_a_step_has_the_teacher_s_answers_and_no_image_that_validates(teacher, digits, tmp_path, monkeypatch):
    keys = {"augment.crop": False, "distill.temperature": 2, "data.batch_per_domain": 64}
    inputs = find_inputs(config_of(teacher, [digits / "collage/0", digits / "neon"], tmp_path / "s", **keys), ALONE)
    bank, config, device = inputs.bank, inputs.config, torch.device("cpu")
    assert inputs.split.record["sides"] == teacher.card.split["sides"] and len(bank.unlabelled) == 10
    assert config.distill.answers == 5 * (160 + 10)

    asked = []
    with closing(Loader("torch", bank.index, config.data, 64, device)) as loader:
        load = loader.load
        monkeypatch.setattr(loader, "load", lambda requests: load(asked.append(each.rows) or each for each in requests))
        batches = list(bank.batches(config, loader, Views(config, Runtime(device, "fp32", False), None), range(1, 6)))
    with torch.no_grad():
        for batch in batches:
            torch.testing.assert_close(
                batch.labels, (teacher.model(batch.images) / 2).softmax(dim=1), atol=1e-4, rtol=0
            )
    rows = np.concatenate(asked)
    assert {*rows} <= {*bank.unlabelled, *np.concatenate([*inputs.split.train.values()])}
    assert np.isin(rows, bank.unlabelled).mean() == pytest.approx(0.5, abs=0.1)


def test_the_teacher_is_asked_once(teacher, tmp_path, monkeypatch):
    computed, add = [], StoredFeatures._add
    monkeypatch.setattr(StoredFeatures, "_add", lambda self, own: computed.append(len(own.images)) or add(self, own))
    fastdg.distill(teacher, keys=STUDENT | {"distill.answers": 3 * 160}, out=tmp_path / "first")
    assert sum(computed) == 160  # its own probe has left the whole images and one view
    keys = {"distill.answers": 3 * 160, "model.name": "test_efficientnet", "data.image_size": 24}
    second = fastdg.distill(teacher.path, keys=STUDENT | keys, out=tmp_path / "second")
    assert sum(computed) == 160 and not second.card.saw_unlabelled and second.model.image_size == 24


def test_it_resumes_only_with_the_same_lessons(teacher, digits, tmp_path):
    new = shutil.copytree(digits / "pen/0", tmp_path / "new")
    fastdg.distill(teacher, new, STUDENT, out=tmp_path / "whole")
    with pytest.raises(Paused):
        train(config_of(teacher, new, tmp_path / "parts"), hide_progress, pause_at=3)
    moved = shutil.move(min(new.iterdir()), tmp_path)
    with pytest.raises(fastdg.UserError, match="its teacher or its unlabelled images have changed"):
        fastdg.distill(teacher, new, STUDENT, out=tmp_path / "parts")
    shutil.move(moved, new)
    fastdg.distill(teacher, new, STUDENT, out=tmp_path / "parts")
    fastdg.fit(tmp_path / "whole/config.yaml", out=tmp_path / "again")
    whole, *others = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts", "again"))
    assert all(torch.equal(whole[name], other[name]) for other in others for name in whole)


def test_a_student_that_has_seen_the_target_is_kept_apart(teacher, digits, tmp_path, capsys):
    keys = as_arguments(STUDENT | {"distill.answers": 50})
    said = printed(capsys, "distill", teacher.path, digits / "pen", *keys, "--out", tmp_path / "seen")
    assert "distillation into test_resnet" in said and "do not show generalization" in said
    assert "generalization" not in printed(capsys, "distill", teacher.path, *keys, "--out", tmp_path / "unseen")
    tables = printed(capsys, "report", tmp_path).split("### ")[1:]
    apart = [each for each in tables if "not generalization" in each.splitlines()[0]]
    assert apart and not any("test_vit" in each for each in apart) and any("test_vit" in each for each in tables)
    assert not any(str(digits / "pen") in each or "unlabelled" in each for each in tables if each not in apart)
    assert set(evaluated(capsys, tmp_path / "seen", f"data.root={digits / 'pen'}")) == {"trained"}
    assert set(evaluated(capsys, tmp_path / "seen")) == {"source validation", "trained"}
    caveats = json.loads(printed(capsys, "evaluate", tmp_path / "seen", "--json"))["caveats"]
    assert "adapted" in [each["kind"] for each in caveats]


def test_a_mistake_is_named(teacher, digits, tmp_path, capsys):
    for words, message in [
        (["method=coral"], "cannot have objective.name=coral"),
        (["data.rename.0=zero"], "must have the same classes"),
        ([digits / "neon"], "are all among the sources"),
        ([tmp_path / "gone"], "there is no"),
    ]:
        assert message in refused(
            capsys, "distill", teacher.path, *words, *as_arguments(STUDENT), "--out", tmp_path / "s"
        )


def test_two_processes_train_the_same_student(teacher, digits, tmp_path):
    keys, new = STUDENT | {"optim.name": "sgd", "optim.lr": 0.01, "model.freeze_bn": True}, digits / "pen/0"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "fastdg"]
    done = python(*launcher, "distill", teacher.path, new, *as_arguments(keys), "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    fastdg.distill(teacher, new, keys, out=tmp_path / "one")
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
