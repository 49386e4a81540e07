"""The tutorial's commands, run in its order and in its words. Only a tiny backbone and a few steps are added."""

import json
import re
import shlex
import shutil
from pathlib import Path

import onnx
import pytest
from PIL import Image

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
            (folder := Path("other-sketches" if number < 3 else "sketches", name)).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    Path("new").mkdir()
    for digit, name in enumerate(("a.png", "b.png", "c.jpg")):
        Image.open(digits / f"pen/{digit + 3}/000.jpg").save(f"new/{name}")


def made_small(command, weights):
    if command.startswith("distill"):
        return f"{command} model.name=test_resnet model.pretrained=false train.minutes=null train.steps=4"
    if not command.startswith(("train", "forecast")):
        return command
    command += f" model.name=test_vit model.pretrained={weights} data.image_size=32 train.minutes=null"
    return command + ("" if "model.tune=head" in command else " train.steps=4")


def fill_in(table):
    header, *rows = (line.split(",") for line in table.read_text().splitlines())
    rows = [[path, Path(path).parent.name, purpose] for path, _, purpose in rows]
    table.write_text("\n".join(map(",".join, [header, *rows])))


@pytest.mark.slow
@pytest.mark.usefixtures("folders", "cache", "warm_starts")
def test_every_command_runs_and_leaves_what_the_page_says(vit_weights, capsys):
    said = {}
    for command in re.findall(r"^\$ fastdg (.*)", PAGE, re.MULTILINE):
        if "--labels" in command:
            fill_in(Path("audit/to_label.csv"))
        said[" ".join(command.split()[:2])] = printed(capsys, *shlex.split(made_small(command, vit_weights)))

    assert "photos: 90 images of 3 classes, laid out as domainbed" in said["data check"]
    assert "On a new domain, expect" in said["forecast auto"]
    header, *rows = (line.split(",") for line in said["predict runs/mine"].splitlines())
    assert ",".join(header) in PAGE and [row[0] for row in rows] == ["new/a.png", "new/b.png", "new/c.jpg"]
    assert {row[1] for row in rows} <= set(CLASSES)
    assert "lists 11 to label for teaching, and 10 for measuring" in said["audit runs/mine"]
    assert "taught with 11 labelled images" in said["adapt runs/mine"]
    assert said["evaluate runs/small"].startswith("all images: ") and "latency" in said["export runs/small"]

    mine, small = (json.loads(Path(f"runs/{name}/result.json").read_text()) for name in ("mine", "small"))
    assert (mine["sources"], mine["target"], small["sources"]) == ([*DOMAINS], None, [*DOMAINS])
    assert all("<img" in Path(page).read_text() for page in ("sketches.html", "audit/audit.html"))
    for picture in ("sheet.png", "maps.png"):
        Image.open(picture).verify()
    assert [output.name for output in onnx.load("model.onnx").graph.output] == ["logits"]
