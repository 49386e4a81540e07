"""The manual's examples run, and its links lead somewhere."""

import csv
import pkgutil
import re
import runpy
import sys
from dataclasses import replace

import pytest
import timm
import torch

import fastdg
from fastdg.cli import main
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.presets import PRESETS
from fastdg.methods.dcaug import Scores
from fastdg.methods.lookup import build_objective
from fastdg.methods.objective import Setup
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import load_recipe
from tests.support.jobs import last_state
from tests.support.runs import CHECKOUT, metrics, train


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_example_of_a_trained_model_agrees_with_predict(digits, tmp_path):
    train(digits, tmp_path, "method=erm train.steps=80 train.eval_every=80 data.image_size=16 data.batch_per_domain=16")
    paths = [digits / f"pen/{digit}/000.jpg" for digit in range(10)]
    assert main(["predict", str(tmp_path), *map(str, paths), "--out", str(tmp_path / "labels.csv")]) == 0
    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text().splitlines()))
    assert len({row["label"] for row in rows}) > 2
    for path, row in zip(paths, rows, strict=True):
        names = {"run": tmp_path, "path": path}
        exec(examples("python.md", "python")[0], names)
        assert names["label"] == row["label"]
        assert names["confidence"].item() == pytest.approx(float(row["confidence"]), abs=0.01)


@pytest.mark.slow
def test_the_example_of_a_plain_loop():
    student, labels = timm.create_model("resnet10t", num_classes=10), torch.arange(8) % 2
    weak = torch.randint(64, (8, 3, 32, 32), dtype=torch.uint8) + 128 * labels.byte().view(-1, 1, 1, 1)
    names = {"student": student, "loader": [(weak, labels)] * 9, "normalize": lambda images: images / 255}
    names["optimizer"] = torch.optim.Adam(student.parameters(), 1e-3)
    exec(examples("python.md", "python")[1], names)
    assert names["loss"] < 2 and names["sfa"].covariance.matrix(1).any() and student.bn1.num_batches_tracked == 9


@pytest.fixture
def with_example(digits, tmp_path, monkeypatch):
    """Saves an example of extending.md under the name that its command gives it, and trains with its keys."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    page = (CHECKOUT / "docs/extending.md").read_text()

    def run(file, more="", out="run"):
        pairs = re.findall(r"```python\n(.*?)```\n\n```\nfastdg train demo (.*?) out=", page, re.DOTALL)
        ((code, keys),) = [pair for pair in pairs if f"={file}:" in pair[1]]
        assert len(code.splitlines()) < 20
        (tmp_path / file).write_text(code)
        return train(digits, tmp_path / out, f"data.image_size=16 {keys} {more}"), metrics(tmp_path / out), code

    return run


@pytest.mark.slow
def test_the_example_of_an_objective(with_example):
    _, light, _ = with_example("vrex.py", "train.steps=1")
    _, heavy, _ = with_example("vrex.py", "train.steps=1 objective.name=vrex:VREx objective.options.weight=10", "heavy")
    assert heavy[0]["loss_penalty"] == pytest.approx(10 * light[0]["loss_penalty"]) and light[0]["loss_penalty"] > 0


@pytest.mark.slow
def test_the_example_of_declarations(with_example):
    def first_loss(weight):
        _, lines, _ = with_example("declared.py", f"train.steps=1 objective.options.weight={weight}", str(weight))
        return lines[0]["loss"]

    mean, worst = first_loss(0), first_loss(1)
    assert mean < worst and first_loss(0.25) == pytest.approx(0.75 * mean + 0.25 * worst)
    config = load_config("demo", ["objective.name=declared.py:WorstDomain", "data.sampling=images"])
    with pytest.raises(UserError, match="needs a step's images by domain"):
        build_objective(config, Setup(8, 2, 2, 2))


@pytest.mark.slow
def test_the_example_of_an_algorithm(with_example, tmp_path):
    _, lines, _ = with_example("tint.py")
    assert lines[0]["loss"] == lines[0]["loss_risk"] != lines[0]["loss_tinted"]
    state = last_state(tmp_path / "run")
    assert state["label/optimizers/tint/objective.tint.0.bias/step"] == state["label/optimizer/head.bias/step"] == 6


@pytest.mark.slow
def test_the_example_of_an_operation(with_example):
    result, _, code = with_example("grain.py")
    assert result["wider_by_operation"]["grain"]["range"] == [0, 1] and any(
        result["wider_by_operation"]["grain"]["drawn"]
    )
    exec(code, names := {})
    grainy = names["grain"](torch.full((2, 3, 64, 64), 128, dtype=torch.uint8), torch.tensor([0, 0.25]))
    assert grainy.float().std(dim=(1, 2, 3)).tolist() == pytest.approx([0, 16], abs=0.5)


@pytest.mark.slow
def test_the_example_of_a_reward(with_example):
    _, lines, code = with_example("harder.py")
    assert 0 < lines[0]["wider_fraction"] < 1
    exec(code, names := {})
    labels = torch.tensor([0, 0])
    student = Scores(torch.tensor([[[0.9, 0.1]] * 2, [[0.2, 0.8]] * 2]).log(), labels)  # both wider views are harder
    teacher = Scores(torch.tensor([[[0.9, 0.1]] * 2, [[0.6, 0.4], [0.4, 0.6]]]).log(), labels)  # one is not recognised
    weak, wider = names["harder"](student, teacher, 0.5)
    assert (wider > weak).tolist() == [True, False]


@pytest.mark.slow
def test_the_example_of_a_loss_on_both_views(with_example):
    _, half, _ = with_example("consistency.py", "train.steps=1")
    _, double, _ = with_example("consistency.py", "train.steps=1 hooks.options.weight=2", "double")
    assert double[0]["loss_views"] == pytest.approx(4 * half[0]["loss_views"]) and half[0]["loss_views"] > 0
    assert double[0]["loss"] - half[0]["loss"] == pytest.approx(3 * half[0]["loss_views"], rel=1e-2)


@pytest.mark.slow
def test_the_example_of_a_callback(with_example, tmp_path):
    for steps in (2, 6):
        _, lines, _ = with_example("curve.py", f"train.steps={steps}")
    evaluations = [f"{line['step']},{line['val_accuracy']}" for line in lines if "val_accuracy" in line]
    assert (tmp_path / "run/curve.csv").read_text().splitlines() == evaluations and len(evaluations) == 3


def test_each_equations_function_exists():
    rows = re.findall(r"\| `(\w+/\w+)\.py` \| `([\w.]+)` \|", (CHECKOUT / "docs/methods.md").read_text())
    assert len(rows) > 10
    for file, name in rows:
        assert callable(pkgutil.resolve_name(f"fastdg.{file.replace('/', '.')}:{name}"))


def test_the_reference_has_every_public_name():
    shown = set(re.findall(r"^::: .*\.(\w+)$", (CHECKOUT / "docs/reference.md").read_text(), re.MULTILINE))
    assert {*fastdg.__all__, *fastdg.augment.__all__, *fastdg.data.__all__} - shown == {"augment", "data", "OPERATIONS"}


def test_the_table_of_needs_is_current():
    page = (CHECKOUT / "docs/baselines.md").read_text()
    assert runpy.run_path(str(CHECKOUT / "docs/needs_table.py"))["with_table"](page) == page


def test_every_method_has_a_row():
    rows = re.findall(r"^\| `([\w+]+)` \|.*\| [\d.]+ \|$", (CHECKOUT / "docs/methods.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(PRESETS)


@pytest.mark.slow
def test_a_model_works_without_fastdg(digits, tmp_path):
    train(digits, tmp_path, "method=erm model.name=test_resnet")
    assert main(["export", str(tmp_path), "--onnx", str(tmp_path / "m.onnx")]) == 0
    path = digits / "pen/3/000.jpg"
    expected = fastdg.load(tmp_path)(fastdg.data.load_image(path)[None])
    with_fastdg, *without = examples("models.md", "python")
    exec(with_fastdg, names := {"path": path, "run": tmp_path})
    assert names["label"] == str(int(expected.argmax()))
    assert names["accuracy"] == fastdg.open_run(tmp_path).result.target_accuracy
    for example in without:
        names = {"path": path, "onnx_file": tmp_path / "m.onnx", "model_file": tmp_path / "model.safetensors"}
        exec(example, names)
        assert "import fastdg" not in example and names["label"] == str(int(expected.argmax()))
        torch.testing.assert_close(torch.as_tensor(names["logits"]), expected, atol=1e-4, rtol=0)


def test_the_sweep_example(tmp_path):
    (tmp_path / "mine.yaml").write_text(*examples("sweeps.md", "yaml"))
    assert load_recipe(str(tmp_path / "mine.yaml")).arms[1].grid["dcaug.lam"] == ["0.2", "0.8"]


def test_the_search_example(tmp_path, digits):
    (tmp_path / "mine.yaml").write_text(*examples("search.md", "yaml"))
    given = {"data.root": [str(digits)], "data.target": ["pen"], "seed": ["0"]}
    runs = plan_runs(replace(load_recipe(str(tmp_path / "mine.yaml")), trials=2), given, None)
    assert [run.searched for run in runs] == [["optim.lr"], ["optim.lr", "dcaug.lam"]] * 2


def test_the_config_example(tmp_path):
    (tmp_path / "mine.yaml").write_text(*examples("config.md", "yaml"))
    assert load_config(tmp_path / "mine.yaml", ["data.target=sketch"]).optim.lr == 2e-5


def test_the_readmes_links():
    """MkDocs checks the manual's own."""
    links = re.findall(r"\]\((?!http)([^)]+)\)", (CHECKOUT / "README.md").read_text())
    assert links
    for link in links:
        file, _, anchor = link.partition("#")
        assert (CHECKOUT / file).exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", (CHECKOUT / file).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link
