"""The benchmark of `auto`: that it records what the command gives, resumes, and averages whole seeds only."""

import json
from dataclasses import replace

import pytest

from bench.auto import page
from bench.auto.__main__ import main, sample_of
from bench.auto.records import Record, read_records, write_records
from bench.auto.summary import table
from fastdg import cli

pytestmark = pytest.mark.usefixtures("cache")

RUN = Record("set", "a CPU", "", "auto", 10, "a", 0, 90, 70, 99, 8, 2.5, "net", None, 4, 100, 50, "dali", None)


def test_the_table_averages_the_seeds_that_have_every_target_and_then_the_sets():
    records = [
        RUN,
        replace(RUN, target="b", accuracy=80),
        replace(RUN, seed=1, accuracy=94, probe_accuracy=74),
        replace(RUN, seed=1, target="b", accuracy=82),
        replace(RUN, seed=2, accuracy=0, probe_accuracy=0),
        replace(RUN, arm="erm"),
        replace(RUN, data="other", accuracy=50.5, probe_accuracy=41),
        replace(RUN, data="other", arm="erm", accuracy=30, probe_accuracy=0),
    ]
    assert table(records).splitlines() == [
        "| set | left out in turn | plain probe | `auto` | `erm` |",
        "| --- | --- | --- | --- | --- |",
        "| `set` | a, b | 71.0 | 86.5 |  |",
        "| `other` | a | 41.0 | 50.5 | 30.0 |",
        "| **mean** |  | 56.0 | 68.5 |  |",
    ]
    assert "| `auto`, 10 minutes | `auto`, 5 minutes |" in table([RUN, replace(RUN, budget=5)])


@pytest.mark.parametrize("path", page.PAGES)
def test_the_pages_give_the_stored_results(path):
    text = path.read_text()
    assert page.WRITTEN.search(text) and page.with_tables(text) == text


def test_a_sample_has_as_many_of_each_class_and_holds_the_smaller_ones(digits, tmp_path):
    more, few = (sample_of(digits, count, tmp_path) for count in (3, 2))
    names = [{str(file.relative_to(root)) for file in root.glob("*/*/*")} for root in (more, few)]
    assert (len(names[0]), len(names[1])) == (120, 80) and names[1] < names[0]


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
    assert record.probe_accuracy == pytest.approx(100 * result["plain_probe"]["target"], abs=1e-3)
    assert record.minutes > 0 and 0.1 < record.peak_gb < 10

    capsys.readouterr()
    assert main([*keys, "--arms", "erm", "--out", str(out)]) == 0
    told = capsys.readouterr()
    assert read_records(out) == [earlier, record] and "run 1 of 1" not in told.err
    assert f"| pen | {record.probe_accuracy:.1f} | {record.accuracy:.1f} |" in told.out and "`auto`" not in told.out
    assert out.with_suffix(".md").read_text() in told.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--arms prob", "Did you mean 'probe'?"),
        ("out=runs", "there is no out=DIR"),
        ("optim.lr=1e-5,1e-4", "only data.root, data.target, seed and train.minutes can have several values"),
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
