"""The benchmark of `auto`: that it records what the command gives, resumes, and averages whole seeds only."""

import json
from dataclasses import replace

import pytest

from bench.auto import page
from bench.auto.__main__ import main
from bench.auto.records import Record, read_records, write_records
from bench.auto.summary import chart, points_of, table
from fastdg import cli

pytestmark = pytest.mark.usefixtures("cache")

RUN = Record("set", "a CPU", "", "auto", 10, "a", 0, 90, 99, 8, 2.5, "net", 100, 50, "dali", None)


def test_the_table_averages_the_seeds_that_have_every_target():
    records = [
        RUN,
        replace(RUN, target="b", accuracy=80, minutes=9, peak_gb=3),
        replace(RUN, seed=1, accuracy=94, steps=104),
        replace(RUN, seed=1, target="b", accuracy=82, minutes=11),
        replace(RUN, seed=2, accuracy=0, minutes=99),
        replace(RUN, target="c", accuracy=0),
        replace(RUN, budget=5, accuracy=70, minutes=4, steps=40),
        replace(RUN, budget=5, target="b", accuracy=60, minutes=5, steps=40),
        replace(RUN, arm="erm"),
    ]
    points = points_of(records, ["b", "a"])
    assert table(points, ["b", "a"]).splitlines() == [
        "|  | budget | seeds | a | b | average | steps | minutes | longest run | peak GB |",
        "| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |",
        "| `auto` | 5 | 1 | 70.0 | 60.0 | 65.0 | 40 | 4.5 | 5.0 | 2.5 |",
        "| `auto` | 10 | 2 | 92.0 ± 2.0 | 81.0 ± 1.0 | 86.5 ± 1.5 | 101 | 9.0 | 11.0 | 3.0 |",
    ]
    assert ">minutes on a CPU<" in chart(points, "a CPU").decode()


def test_the_page_has_a_table_for_each_data_set_and_machine():
    records = [RUN, replace(RUN, hardware="a GPU", keys="optim.lr=1", accuracy=70), replace(RUN, seed=1, accuracy=92)]
    before, after = "a\n<!-- python -m bench.auto.page writes from here -->\n", "<!-- to here -->\nb"
    lines = page.with_tables(f"{before}old\n{after}", records).removeprefix(before).removesuffix(after).splitlines()
    assert [line for line in lines if line and not line.startswith(("|  |", "| ---"))] == [
        "**`set` on a CPU**",
        "| `auto` | 10 | 2 | 91.0 ± 1.0 | 91.0 ± 1.0 | 100 | 8.0 | 8.0 | 2.5 |",
        "**`set` on a GPU, with `optim.lr=1`**",
        "| `auto` | 10 | 1 | 70.0 | 70.0 | 100 | 8.0 | 8.0 | 2.5 |",
    ]


def test_the_page_plots_the_table_with_the_most_rows():
    one_row = [replace(RUN, seed=seed) for seed in range(3)]
    two_rows = [replace(RUN, hardware="a GPU", budget=budget) for budget in (5, 10)]
    assert ">minutes on a GPU<" in page.chart_of_longest_table(one_row + two_rows).decode()


def test_the_manual_and_the_readme_give_the_stored_results():
    records, text = read_records(page.RESULTS), page.PAGE.read_text()
    assert page.WRITTEN.search(text) and page.with_tables(text, records) == text
    runs = page.by_conditions(records)[0]
    points = {point.arm: point for point in points_of(runs, list({run.target for run in runs})) if point.budget == 10}
    auto, probe, readme = points["auto"], points["probe"], (page.ROOT / "README.md").read_text()
    assert f"after {auto.minutes:.1f} minutes on two cores | {auto.accuracy.mean:.1f}%" in readme
    assert f"a linear probe's {probe.accuracy.mean:.1f}%" in readme
    assert f"{auto.accuracy.mean - probe.accuracy.mean:.1f} points ahead of the probe" in text


@pytest.mark.slow
@pytest.mark.usefixtures("warm_starts")
def test_it_records_what_the_command_gives_and_does_only_what_is_missing(digits, vit_weights, tmp_path, capsys):
    keys = f"data.root={digits} data.target=pen model.name=test_vit model.pretrained={vit_weights} data.image_size=16"
    keys = f"{keys} train.device=cpu data.backend=torch train.minutes=null train.steps=4 seed=1".split()
    out = tmp_path / "figures.jsonl"
    write_records(out, [RUN])
    assert main([*keys, "--arms", "erm", "--out", str(out)]) == 0
    earlier, record = read_records(out)
    assert cli.main(["train", "auto", *keys, "method=erm", f"out={tmp_path}/run"]) == 0
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert earlier == RUN and (record.arm, record.target, record.seed, record.steps) == ("erm", "pen", 1, 4)
    assert record.accuracy == pytest.approx(100 * result["target_accuracy"], abs=1e-3)
    assert record.val_accuracy == pytest.approx(100 * result["val_accuracy"], abs=1e-3)
    assert record.minutes > 0 and 0.1 < record.peak_gb < 10

    capsys.readouterr()
    assert main([*keys, "--arms", "erm", "--out", str(out)]) == 0
    told = capsys.readouterr()
    assert read_records(out) == [earlier, record] and "run 1 of 1" not in told.err
    assert f"| `erm` | none | 1 | {record.accuracy:.1f} |" in told.out and "`auto`" not in told.out
    assert "> erm<" in out.with_suffix(".svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--arms prob", "Did you mean 'probe'?"),
        ("out=runs", "there is no out=DIR"),
        ("optim.lr=1e-5,1e-4", "only data.target, seed and train.minutes can have several values"),
        ("data.target=null", "each run needs one domain"),
        ("--out plot.svg", "must end in .jsonl"),
        ("--out other.jsonl", "other.jsonl is not a file of this benchmark's figures"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arguments, message, digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.jsonl").write_text('{"step": 1}\n')
    assert main([f"data.root={digits}", "seed=0", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["other.jsonl"]
