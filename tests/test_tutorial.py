"""The tutorial's commands, run in its order and in its words. Only a tiny backbone and a few steps are added."""

import json
import re
import shlex
import shutil
from pathlib import Path

import onnx
import pytest
from PIL import Image

from fastdg.models.backbones import check_name
from tests.support.runs import CHECKOUT
from tests.support.using import printed

PAGE = (CHECKOUT / "docs/tutorial.md").read_text()
DOMAINS = {"art_painting": "collage", "cartoon": "neon", "photo": "poster"}  # and the digits that stand in for each
CLASSES = ("dog", "elephant", "horse")


@pytest.fixture
def folders(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for digit, name in enumerate(CLASSES):
        for domain, style in DOMAINS.items():
            shutil.copytree(digits / style / str(digit), f"photos/{domain}/{name}")
        for number, file in enumerate(sorted((digits / "pen" / str(digit)).iterdir())):
            (folder := Path("few" if number < 4 else "sketches", name)).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    Path("new").mkdir()
    for digit, name in enumerate(("a.png", "b.png", "c.jpg")):
        Image.open(digits / f"pen/{digit + 3}/000.jpg").save(f"new/{name}")


def made_small(command, weights):
    if not command.startswith(("train", "forecast")):
        return command
    for name in re.findall(r"model\.name=(\S+)", command):
        check_name(name)
    if "model.init=" not in command:
        command += f" model.name=test_vit model.pretrained={weights} data.image_size=32"
    return command + " train.minutes=null" + ("" if "model.tune=head" in command else " train.steps=4")


@pytest.mark.slow
@pytest.mark.usefixtures("folders", "cache", "warm_starts")
def test_every_command_runs_and_leaves_what_the_page_says(vit_weights, capsys):
    said = {}
    for program, command in re.findall(r"^\$ (\S+) (.*)", PAGE, re.MULTILINE):
        if program == "fastdg":
            said[" ".join(command.split()[:2])] = printed(capsys, *shlex.split(made_small(command, vit_weights)))
        else:
            assert (program, command.split()[0]) == ("cp", "-r")
            shutil.copytree(*command.split()[1:])

    assert "photos: 90 images of 3 classes, laid out as domainbed" in said["data check"]
    assert "On a new domain, expect" in said["forecast auto"]
    header, *rows = (line.split(",") for line in said["predict runs/mine"].splitlines())
    assert ",".join(header) in PAGE and [row[0] for row in rows] == ["new/a.png", "new/b.png", "new/c.jpg"]
    assert {row[1] for row in rows} <= set(CLASSES)
    assert "adapted to 18 images" in said["adapt runs/mine"]
    assert all(said[f"evaluate runs/{name}"].startswith("all images: ") for name in ("mine", "adapted", "more"))

    mine, more = (json.loads(Path(f"runs/{name}/result.json").read_text()) for name in ("mine", "more"))
    assert (mine["sources"], mine["target"], more["sources"]) == ([*DOMAINS], None, [*DOMAINS, "sketch"])
    assert Path("runs/calibrated/model.safetensors").is_file() and "<img" in Path("sketches.html").read_text()
    for picture in ("sheet.png", "maps.png"):
        Image.open(picture).verify()
    assert [output.name for output in onnx.load("model.onnx").graph.output] == ["logits", "labels", "confidences"]
