"""Every command that writes a file for its user."""

import base64
import csv
import io
import os
import re
import shutil

import pytest

from fastdg.cli import doctor, main
from tests.support.runs import train
from tests.support.using import printed, refused

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.slow]

COMMANDS = {
    "paper.tex": "report run --out paper.tex",
    "table.md": "report run --out table.md",
    "table.csv": "report run --out table.csv",
    "run/report.html": "report run --format html",
    "figures/data-02-training-loss.svg": "report run --figures figures",
    "page.html": "evaluate run --html page.html",
    "labels.csv": "predict run DATA/pen --out labels.csv",
    "model.onnx": "export run --onnx model.onnx --novelty",
    "maps.pdf": "explain run DATA/pen/0/000.jpg --out maps.pdf",
    "maps.html": "explain run DATA/pen/0 --out maps.html",
    "preview.png": "preview DATA/pen/0 --size 16",
    "sheet.jpg": "data check DATA --sheet sheet.jpg",
    "doctor.json": "doctor --json doctor.json",
}


@pytest.fixture(scope="module")
def made(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private place")
    train(shutil.copytree(digits, folder / "data"), folder / "run", "method=erm data.image_size=16")
    return folder


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_stays_and_our_own_is_replaced(name, made, tmp_path, cache, capsys, monkeypatch):
    monkeypatch.setattr(doctor, "examine", list)  # it takes minutes
    monkeypatch.chdir(tmp_path)
    run, file = shutil.copytree(made / "run", tmp_path / "run"), tmp_path / name
    words = [run if word == "run" else word.replace("DATA", str(made / "data")) for word in COMMANDS[name].split()]
    file.parent.mkdir(exist_ok=True)
    file.write_text("path,label,confidence\nmine\n")
    before = sorted(tmp_path.rglob("*"))
    assert "--force" in refused(capsys, *words) and file.read_text().endswith("mine\n")
    assert sorted(tmp_path.rglob("*")) == before

    printed(capsys, *words, "--force")
    shutil.rmtree(cache, ignore_errors=True)
    printed(capsys, *words)
    if name != "labels.csv":  # its paths are its point
        places = str(tmp_path.parent), "site-packages", os.path.dirname(doctor.__file__).removesuffix("/cli")  # noqa: PTH120
        assert not [place for place in places if place.encode() in file.read_bytes()]

    file.write_bytes(edited := file.read_bytes() + b"checked\n")
    assert "has been changed" in refused(capsys, *words) and file.read_bytes() == edited


def test_rows_and_figures_name_a_start_without_its_folders(made, tmp_path, capsys):
    for number, start in enumerate((made / "run", shutil.copytree(made / "run", tmp_path / "other/run"))):
        train(
            made / "data", tmp_path / f"runs/{number}", f"method=erm data.image_size=16 model.init={tmp_path}/other/run"
        )
        config = tmp_path / f"runs/{number}/config.yaml"
        config.write_text(config.read_text().replace(f"{tmp_path}/other/run", str(start)))
    printed(capsys, "report", tmp_path / "runs", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    page += "".join(base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,(.*?)"', page))
    assert "model.init=other/run" in page and f"model.init={made.name}/run" in page
    assert str(tmp_path.parent) not in page


def test_a_picture_among_its_images_is_not_drawn_into_itself(made, tmp_path, capsys):
    shutil.copy(made / "data/pen/0/000.jpg", tmp_path)
    drawn = []
    for _ in range(2):
        printed(capsys, "preview", tmp_path, "--size", 16, "--out", tmp_path / "preview.png")
        drawn.append((tmp_path / "preview.png").read_bytes())
    assert drawn[0] == drawn[1]


def test_odd_names_survive_every_csv(digits, tmp_path, capsysbinary):
    root, target, classes = tmp_path / "data", "new\rone", {"0": "a\rb", "1": 'c\n"d",'}
    for old, domain in (("pen", "pen"), ("neon", target)):
        for digit, name in classes.items():
            shutil.copytree(digits / old / digit, root / domain / name)
    shutil.copy(digits / "pen/2/000.jpg", root / "pen/a\rb" / os.fsdecode(b"caf\xe9\r.jpg"))
    keys = "method=erm", "train.steps=2", "data.image_size=16", 'data.target=["new\\rone"]'
    assert main(["train", "demo", f"data.root={root}", f"out={tmp_path / 'run'}", *keys]) == 0

    def rows(*words):
        capsysbinary.readouterr()
        assert main(list(map(str, words))) == 0
        content = capsysbinary.readouterr().out
        assert main([*map(str, words), "--out", str(tmp_path / "out.csv")]) == 0
        assert (tmp_path / "out.csv").read_bytes() == content
        return list(csv.DictReader(io.StringIO(content.decode(errors="surrogateescape"), newline="")))

    labels = rows("predict", tmp_path / "run", root, "--top", 2)
    assert sorted(row["path"] for row in labels) == sorted(map(str, root.glob("*/*/*")))
    assert all({row["label"], row["label_2"]} == set(classes.values()) for row in labels)
    assert {row["target"] for row in rows("report", tmp_path / "run", "--format", "csv")} == {target, "average"}
