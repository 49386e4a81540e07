"""The manual's examples run, and its links lead somewhere."""

import re

import torch
from torch import nn

import fastdg
from fastdg.cli import main
from fastdg.config import load_config
from fastdg.sweep.recipes import load_recipe
from tests.support.runs import CHECKOUT, train

PAGES = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_examples(digits, tmp_path):
    train(digits, tmp_path)
    model = fastdg.load(tmp_path)
    names = {
        "run": tmp_path,
        "path": digits / "pen/3/000.jpg",
        "weak": torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8),
        "labels": torch.tensor([3, 5]),
        "student": model,
        "teacher": model,
        "below": nn.Sequential(model.normalize, model.backbone.blocks[:3]),
        "above": nn.Sequential(model.backbone.blocks[3], nn.Flatten(), model.head),
    }
    exec("\n".join(examples("python.md", "python")), names)
    assert names["label"] in model.classes and names["chose_wider"].shape == (2,) and names["loss"].requires_grad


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
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], link
