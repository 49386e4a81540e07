"""A run keeps its plug-ins, and two versions of one are two methods."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from fastdg.cli import main
from tests.support.runs import metrics, python
from tests.support.sides import SMALL, write_scenes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache", "warm_starts")]

CODE = """import fastdg
from tools.beside import WEIGHT
class Mine(fastdg.Objective):
    def loss(self, features, head, batch):
        return {"risk": batch.cross_entropy(head(features)).mean() + WEIGHT * features.square().mean()}
def note(line):
    pass
"""
KEYS = f"pacs data.root=data data.target=b {SMALL} method=erm train.steps=2 data.batch_per_domain=4"


def run(folder, words, status=0):
    done = python("-B", "-m", "fastdg", *words.split(), cwd=folder)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def project(tmp_path):
    write_scenes(tmp_path / "project/data", "ab", 20)
    (tmp_path / "project/mine.py").write_text(CODE)
    (tmp_path / "project/tools").mkdir()  # with no __init__.py
    (tmp_path / "project/tools/beside.py").write_text("WEIGHT = 1\n")
    return tmp_path / "project"


@pytest.mark.parametrize("source", ["mine.py", "mine"])
def test_a_run_repeats_from_any_folder_with_the_code_that_it_had(project, tmp_path, source):
    train = f"train {KEYS} objective.name={source}:Mine hooks.callbacks={source}:note out=run"
    run(project, train)
    (project / "tools/beside.py").write_text("WEIGHT = 50\n")
    assert f"{source} has changed" in run(project, f"{train} train.steps=4", status=2)
    run(project, "train run/config.yaml out=here")
    shutil.move(project, tmp_path / "moved")
    run(tmp_path, "train moved/run/config.yaml out=there")
    first, *others = (load_file(tmp_path / each / "model.safetensors") for each in ("moved/run", "moved/here", "there"))
    for weights in others:
        torch.testing.assert_close(weights, first, atol=0, rtol=0)
    run(tmp_path, "train moved/run/config.yaml out=moved/run train.steps=4")


@pytest.mark.parametrize("source", ["mine.py", "mine"])
def test_a_process_that_lives_on_trains_the_code_as_it_is_now(project, source, monkeypatch):
    monkeypatch.chdir(project)
    path, losses = sys.path.copy(), []
    for weight in (0, 10, 200):
        (project / "tools/beside.py").write_text(f"WEIGHT = {weight}\n")
        assert main(f"train {KEYS} train.steps=1 objective.name={source}:Mine out=run{weight}".split()) == 0
        losses.append(metrics(project / f"run{weight}")[0]["loss"])
    assert losses[2] - losses[0] == pytest.approx(20 * (losses[1] - losses[0]), rel=1e-2) and losses[1] > losses[0]
    assert sys.path == path and not {"mine", "tools", "tools.beside"} & sys.modules.keys()


def test_a_class_that_is_in_no_file_is_refused(project):
    assert "%%writefile" in run(project, f"train {KEYS} objective.name=__main__:Mine out=run", status=2)


def test_a_run_goes_on_from_another_folder_with_the_model_that_it_began_from(project, tmp_path):
    run(project, f"train {KEYS} out=first")
    run(project, f"train {KEYS} model.init=first out=second")
    assert "resuming" in run(tmp_path, "train project/second/config.yaml out=project/second train.steps=4")
    assert "already holds" in run(project, f"train {KEYS} model.init=first out=second train.steps=4")


def test_two_versions_are_never_seeds_of_one(project):
    keys = f"{KEYS} objective.name=mine.py:Mine"
    run(project, f"sweep {keys} out=runs seed=0")
    (project / "tools/beside.py").write_bytes(b"WEIGHT = 1\r\n")  # as Windows checks it out
    run(project, f"sweep {keys} out=runs seed=0 --list")
    (project / "tools/beside.py").write_text("WEIGHT = 50\n")
    assert "mine.py has changed" in run(project, f"sweep {keys} out=runs seed=0,1", status=2)
    run(project, f"sweep {keys} out=runs seed=1")
    versions = {json.loads(each.read_text())["plugins"]["mine.py"] for each in project.glob("runs/**/result.json")}
    table = run(project, "report runs")
    assert len(versions) == 2 and all(f"version {each}" in table for each in versions) and "±" not in table
