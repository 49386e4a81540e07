import json
import os
import pty
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from fastdg.cli import main
from fastdg.data.benchmarks import BENCHMARKS, differences
from tests.support.images import write_tree
from tests.support.runs import python


@pytest.fixture
def root(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    shutil.rmtree(root / "neon/7")
    shutil.copy(root / "pen/1/000.jpg", root / "poster/1/leak.jpg")
    shutil.copy(root / "neon/2/000.png", root / "neon/3/twice.png")
    (root / "pen/4/page.jpg").write_text("<html>")
    for name, corner in (("a", 0), ("b", 255)):  # the same length and last bytes, and yet not the same
        picture = Image.new("RGB", (64, 64))
        picture.putpixel((0, 0), (corner, 0, 0))
        picture.save(root / f"pen/5/{name}.ppm")
    whole = (root / "collage/0/000.png").read_bytes()
    (root / "collage/0/000.png").write_bytes(whole[:100] + bytes(100) + whole[200:])
    return root


def test_json(root, capsys):
    assert main(["data", "check", str(root), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["layout"], found["classes"], found["missing_classes"]) == (
        "domainbed",
        list("0123456789"),
        {"neon": ["7"]},
    )
    assert found["domains"]["pen"] == dict.fromkeys("0123456789", 10) | {"5": 12} and found["benchmark"] is None
    assert [file["path"] for file in found["skipped"]] == ["pen/4/page.jpg"] and found["skipped"][0]["reason"]
    assert found["duplicates"] == [
        {"paths": ["neon/2/000.png", "neon/3/twice.png"], "domains": ["neon"], "classes": ["2", "3"]},
        {"paths": ["pen/1/000.jpg", "poster/1/leak.jpg"], "domains": ["pen", "poster"], "classes": ["1"]},
    ]
    assert main(["data", "check", str(root), "--json", "--decode"]) == 0
    assert [file["path"] for file in json.loads(capsys.readouterr().out)["skipped"]][1:] == ["collage/0/000.png"]


def test_text_and_the_contact_sheet(root, tmp_path, capsys):
    assert main(["data", "check", str(root), "--sheet", str(tmp_path / "sheet.png"), "data.target=poster"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^7 +10 +- +10 +10$", out, re.MULTILINE) and re.search(r"total +100 +91 +102 +101", out)
    assert "the target: a leak (1):\n  pen/1/000.jpg = poster/1/leak.jpg" in out and "(labelled differently)" in out
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    expected = np.asarray(Image.open(root / "neon/1/000.png").resize((72, 72), Image.BILINEAR))
    assert np.array_equal(sheet[102:174, 478:550], expected) and sheet[546:618, 478:550].std() == 0


def test_what_training_would_refuse_is_shown_first_and_exits_2(tmp_path, capsys):
    write_tree(tmp_path, ["photo/dog/1.png", "photo/horse/1.png", "sketch/dog/1.png"])
    assert main(["data", "check", str(tmp_path)]) == 2
    out, err = capsys.readouterr()
    assert "Differences from PACS" in out and "sketch has 1 images, not 3,929" in out and "too few images" in err


def test_the_right_counts_show_no_difference():
    counts = {
        domain.upper(): dict.fromkeys("abcdef", 1) | {"g": n - 6} for domain, n in BENCHMARKS["pacs"].images.items()
    }
    assert differences(BENCHMARKS["pacs"], counts) == []


def test_it_does_not_wait_for_torch(digits):
    done = python("-X", "importtime", "-m", "fastdg", "data", "check", digits)
    assert done.returncode == 0 and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_a_terminal_gets_a_bar(digits):
    screen, terminal = pty.openpty()
    command, environment = [sys.executable, "-m", "fastdg", "data", "check", digits], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError), os.fdopen(screen, "rb", 0) as lines:  # reading fails once the command is gone
            while chunk := lines.read(4096):
                shown += chunk
    assert re.search("reading headers.*━.*400 of 400 files", shown.decode())
