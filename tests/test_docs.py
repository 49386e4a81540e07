"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
import timm
import torch

import fastdg
from fastdg.cli import main
from fastdg.config import load_config
from fastdg.config.presets import PRESETS
from fastdg.sweep.recipes import load_recipe
from tests.support.runs import CHECKOUT, metrics, train

PAGES = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


def test_the_example_of_a_trained_model(digits, tmp_path):
    train(digits, tmp_path)
    names = {"run": tmp_path, "path": digits / "pen/3/000.jpg"}
    exec(examples("python.md", "python")[0], names)
    assert names["label"] in fastdg.load(tmp_path).classes


def test_the_example_of_a_plain_loop():
    student, labels = timm.create_model("resnet10t", num_classes=10), torch.arange(8) % 2
    weak = torch.randint(64, (8, 3, 32, 32), dtype=torch.uint8) + 128 * labels.byte().view(-1, 1, 1, 1)
    names = {"student": student, "loader": [(weak, labels)] * 9, "normalize": lambda images: images / 255}
    names["optimizer"] = torch.optim.Adam(student.parameters(), 1e-3)
    exec(examples("python.md", "python")[1], names)
    assert names["loss"] < 2 and names["sfa"].covariance.matrix(1).any() and student.bn1.num_batches_tracked == 9


def test_the_example_of_an_objective(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vrex.py").write_text(examples("python.md", "python")[2])
    penalties = []
    for name, weight in (("vrex.py:VREx", "objective.options.weight=1"), ("vrex:VREx", "")):
        train(digits, tmp_path / name[:5], f"objective.name={name} {weight} train.steps=1")
        penalties.append(metrics(tmp_path / name[:5])[0]["loss_penalty"])
    assert penalties[1] == pytest.approx(10 * penalties[0]) and penalties[0] > 0


def test_every_method_has_a_row():
    rows = re.findall(r"^\| `(\w+)` \|.*\| [\d.]+ \|$", (CHECKOUT / "docs/methods.md").read_text(), re.MULTILINE)
    assert rows == list(PRESETS)


def test_a_model_works_without_fastdg(digits, tmp_path):
    train(digits, tmp_path, "method=erm model.name=test_resnet")
    assert main(["export", str(tmp_path), "--onnx", str(tmp_path / "m.onnx")]) == 0
    path = digits / "pen/3/000.jpg"
    expected = fastdg.load(tmp_path)(fastdg.data.load_image(path)[None])
    for example in examples("models.md", "python"):
        names = {"path": path, "onnx_file": tmp_path / "m.onnx", "model_file": tmp_path / "model.safetensors"}
        exec(example, names)
        assert "import fastdg" not in example and names["label"] == str(int(expected.argmax()))
        torch.testing.assert_close(torch.as_tensor(names["logits"]), expected, atol=1e-4, rtol=0)


def test_the_sweep_example(tmp_path):
    (tmp_path / "mine.yaml").write_text(*examples("sweeps.md", "yaml"))
    assert load_recipe(str(tmp_path / "mine.yaml")).arms[1].grid["dcaug.lam"] == ["0.2", "0.8"]


def test_the_config_example(tmp_path):
    (tmp_path / "mine.yaml").write_text(*examples("config.md", "yaml"))
    assert load_config(tmp_path / "mine.yaml", ["data.target=sketch"]).optim.lr == 2e-5


def test_links():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    assert links
    for page, link in links:
        file, _, anchor = link.partition("#")
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]  # as on GitHub
        assert not anchor or anchor in anchors, link
