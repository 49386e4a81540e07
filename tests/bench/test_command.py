"""That the benchmark runs and its report holds together. How fast anything is, no test asks."""

import json
from dataclasses import replace

import pytest
import torch

from bench import copies, indexing, page, peer, sharing, streaming
from bench.__main__ import main
from bench.setting import SIZES, Setting
from bench.table import Figure, Row, markdown
from fastdg.runtime.device import Runtime
from tests.support.runs import python


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_a_tiny_run_reports_ratios_of_its_own_rates(tmp_path, device):
    sizes = f"--image-size 32 --per-domain 1 --rounds 2 --turn 1 --minutes 60 --device {device.type}".split()
    headline = "dcaug_label/resnet18" if device.type == "cpu" else "dcaug_label/resnet50/pacs"
    done = python("-m", "bench", *sizes, "--only", headline, "covariance", "--out", tmp_path / "bench.json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "bench.json").read_text())
    assert report["versions"]["torch"] and report["cores"] and "commit" in report
    rates, stages = ({f["name"]: f["samples"] for f in row["figures"]} for row in report["rows"][:2])
    assert rates["over plain"] == pytest.approx([a / b for a, b in zip(rates["fastdg"], rates["plain"], strict=True)])
    assert rates["fast over careful"] == pytest.approx(
        [a / b for a, b in zip(rates["fast"], rates["careful"], strict=True)]
    )
    assert rates["one choice over plain"] == pytest.approx(
        [a / b for a, b in zip(rates["one choice"], rates["plain"], strict=True)]
    )
    assert {"waiting for data", "scoring", "backward", "EMA"} < set(stages) and stages["other"][0] >= 0
    assert all(f"| {row['what']} |" in done.stdout for row in report["rows"])


@pytest.mark.slow
def test_copies_are_counted(digits, cache):
    _, files, joined, largest, saved_again, *_ = copies.row(str(digits))
    assert files == "400" and float(joined[:-1]) < 3 and int(largest) < 4 and int(saved_again[:-1]) > 90


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_indexing_is_timed_on_as_many_images_as_it_says(tmp_path):
    setting = Setting(Runtime(torch.device("cpu"), "fp32", False), replace(SIZES["cpu"], files=1, rounds=1), tmp_path)
    assert next(indexing.measure(setting)).what == "indexing 2,070 images as `domainbed`"


@pytest.mark.slow
def test_the_shared_and_the_unshared_arm_end_with_the_same_weights(tmp_path):
    sizes = replace(SIZES["cpu"], image_size=32, per_domain=1, rounds=1)
    row = next(sharing.measure(Setting(Runtime(torch.device("cpu"), "fp32", False), sizes, tmp_path)))
    assert [figure.name for figure in row.figures[1:3]] == ["over unshared", "over tuning all"]
    assert row.figures[3].median < 5


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_memory_is_measured_for_each_command_at_two_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "TRAIN", [*streaming.TRAIN, "data.image_size=16", "augment.jitter=0"])
    setting = Setting(Runtime(torch.device("cpu"), "fp32", False), replace(SIZES["cpu"], streamed=400), tmp_path)
    rows = list(streaming.measure(setting))
    assert [row.what.split("`")[1] for row in rows] == ["predict", "evaluate", "adapt", "audit"]
    assert all([figure.name for figure in row.figures] == ["40 images", "400 images"] for row in rows)
    assert len((tmp_path / "400 images.csv").read_text().splitlines()) == 401


def test_the_table():
    row = Row("a", [Figure("b", [1234.5, 2, 30.04], "ms"), Figure("", [0.126], "%")], "no c")
    assert markdown([row]).splitlines()[-1] == "| a | b 30.0 ms (2.00–1,234); 0.13%; no c |"


@pytest.mark.parametrize(
    ("files", "more", "message"),
    [
        (False, "", "needs a checkout"),
        (True, "", "--image-size 224"),
        (True, "--image-size 224 --only erm", "leaves out"),
    ],
)
def test_a_peer_that_cannot_be_timed_is_refused(tmp_path, capsys, files, more, message):
    for file in ("domainbed/algorithms/algorithms.py", peer.SETTINGS) if files else ():
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    assert main(["--device", "cpu", "--peer", str(tmp_path), "--out", str(tmp_path / "out.json"), *more.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_manual_gives_the_stored_costs_of_trials():
    rows = json.loads(page.RESULTS.with_name("trials.json").read_text())["rows"]
    for row in (row for row in rows if row["what"].endswith("CPU time")):
        first, further, ratio = (str(Figure(**figure | {"name": ""})) for figure in row["figures"])
        assert f"| {first} | {further.split(' (')[0]} | {ratio} |" in page.PAGE.read_text()


def test_the_manual_and_the_readme_give_the_stored_results():
    results, text = json.loads(page.RESULTS.read_text()), page.PAGE.read_text()
    assert page.table(results) in text and page.with_table(text, results) == text
    (rates,) = page.read_rows(results, "**`dcaug_label`")
    readme = (page.ROOT / "README.md").read_text()
    for name in ("over authors", "over careful", "fast over authors", "one choice over authors"):
        assert f"{rates[name].median:.2f}×" in readme and f"{rates[name].median:.2f}×" in text
    assert f">{rates['fastdg'].median:.2f}<" in page.chart(results).decode()
    assert f">{rates['fastdg'].median:.2f}<" in page.CHART.read_text()
