"""What spoils a figure is found, and goes wherever the figure goes."""

import csv
import html
import json
import shutil

import pytest

from fastdg.cli import main
from fastdg.run.caveats import of_model
from tests.support.checks import check, kinds, text_of
from tests.support.images import write_tree
from tests.support.runs import short_run, train

KEYS = "method=erm data.target=y data.image_size=16 data.backend=torch train.steps=2 data.split=official"


@pytest.fixture
def spoilt(tmp_path):
    """`val` is a copy of `train` but for one class. The target has two of those files, and two that are bad."""
    root = write_tree(tmp_path / "data", [f"{d}/train/{c}/{n}.png" for d in "xy" for c in "abc" for n in range(4)])
    shutil.copytree(root / "x/train", root / "x/val", ignore=shutil.ignore_patterns("c"))
    (root / "y/train").rename(root / "y/test")
    for name in ("0.png", "1.png"):
        shutil.copy(root / "x/train/a" / name, root / "y/test/a" / name)
    (root / "y/test/b/0.png").write_text("<html>")
    whole = (root / "y/test/b/1.png").read_bytes()
    (root / "y/test/b/1.png").write_bytes(whole[:60] + bytes(100) + whole[160:])  # only decoding shows this one
    return root


@pytest.mark.slow
def test_they_reach_the_summary_the_result_evaluate_and_every_format(spoilt, tmp_path, capsys):
    result = train(spoilt, tmp_path / "run", KEYS)
    assert text_of(result, "target_in_source").startswith("2 of the target's files are also in a source")
    assert text_of(result, "copies_in_validation").startswith("8 of the 8 validation images")
    assert text_of(result, "class_without_validation").endswith(": c.")
    assert text_of(result, "target_skipped").startswith("2 of the target's files")
    texts = [caveat["text"] for caveat in result["caveats"]]

    def assert_shown(*command, read=str):
        capsys.readouterr()
        assert main(list(map(str, command))) == 0
        shown = read(capsys.readouterr().out)
        assert [text for text in texts if text not in shown] == []

    assert_shown("train", *short_run(spoilt, tmp_path / "run"), *KEYS.split())
    assert_shown("evaluate", tmp_path / "run")
    for table in (1, 2):
        assert_shown("report", tmp_path, read=lambda out, table=table: out.split("###")[table].replace("\\", ""))
        latex = "report", tmp_path, "--format", "latex"
        assert_shown(*latex, read=lambda out, table=table: out.split("caption")[table].replace("\\", ""))
    for row in range(4):
        as_csv = "report", tmp_path, "--format", "csv"
        assert_shown(*as_csv, read=lambda out, row=row: list(csv.DictReader(out.splitlines()))[row]["caveats"])
    page = "report", tmp_path, "--format", "html", "--no-models"
    assert_shown(*page, read=lambda out: html.unescape((tmp_path / "report.html").read_text()))


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_a_sweep_prints_them_and_says_when_seeds_saw_other_images(spoilt, tmp_path, capsys):
    command = ["sweep", *short_run(spoilt, tmp_path / "sweep"), *KEYS.split()]
    assert main([*command, "seed=0"]) == 0
    out = capsys.readouterr().out
    assert "2 of the target's files are also in a source" in out and "same images" not in out
    shutil.copy(spoilt / "x/train/a/0.png", spoilt / "x/train/a/1.png")
    assert main([*command, "seed=1"]) == 0 and "did not see the same images" in capsys.readouterr().out
    assert main(["report", str(tmp_path / "sweep"), "--format", "csv"]) == 0
    assert all("same images" in row["caveats"] for row in csv.DictReader(capsys.readouterr().out.splitlines()))


@pytest.mark.slow
def test_retraining_keeps_those_of_the_split_that_its_figures_are_from(spoilt, tmp_path):
    assert "copies_in_validation" in kinds(train(spoilt, tmp_path / "run", f"{KEYS} train.retrain=true"))


def test_the_stratified_split_mends_those_of_the_split(spoilt, capsys):
    assert check(spoilt, capsys, "data.split=stratified", "data.sources=x").caveats == []


@pytest.mark.slow
def test_clean_data_and_a_model_that_has_learnt_have_none(digits, tmp_path):
    settings = (
        "method=erm data.target=pen train.steps=200 train.eval_every=200 data.image_size=16 data.batch_per_domain=16"
    )
    assert kinds(train(digits, tmp_path / "long", f"{settings} data.split=stratified")) == []
    assert "at_chance" in kinds(train(digits, tmp_path / "short", f"{settings} train.steps=1"))
    result = json.loads((tmp_path / "short/result.json").read_text())
    del result["caveats"]  # as the first release stored it
    (tmp_path / "short/result.json").write_text(json.dumps(result))
    assert main(["report", str(tmp_path / "short"), "--out", str(tmp_path / "table.md")]) == 0
    assert "at chance" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(
    ("recalls", "expected"),
    [
        ([1, 0], ["at_chance", "one_class"]),
        ([0.6, 0.5], ["at_chance"]),
        ([0.7, 0.5], []),
        ([0.07] * 10, ["at_chance"]),
        ([0.2] * 10, []),
        ([0.02] * 345, []),
        ([1] + [0] * 344, ["at_chance", "one_class"]),
        ([0, 0, 0], ["at_chance"]),
    ],
)
def test_chance_and_one_class(recalls, expected):
    by_class = {str(number): recall for number, recall in enumerate(recalls)}
    found = of_model(list(by_class), {"the target": {"y": by_class | {"a class that the model lacks": 0}}})
    assert [caveat.kind for caveat in found] == expected
