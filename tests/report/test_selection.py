"""The rules of selection, on sweeps whose figures are made up, and on one that is trained."""

import csv
import json
import shutil
from statistics import fmean

import pytest

from fastdg.cli import main
from fastdg.report.runs import find_runs
from fastdg.report.selection import choose
from fastdg.report.study import studies
from tests.support.reports import DOMAINS, lines, made_up_sweep
from tests.support.runs import metrics, short_run

pytestmark = pytest.mark.slow

# What DomainBed's model_selection.py, at commit b93c22a, chooses from the records of `searched`: the target's accuracy
# in 64ths, for each seed. Under either rule, two trials tie for the best in 7 of the 12 cells.
DOMAINBED = {
    "source": {"collage": [47, 57, 59], "neon": [41, 34, 42], "pen": [38, 30, 55], "poster": [34, 32, 34]},
    "leave_one_out": {"collage": [54, 37, 58], "neon": [41, 40, 31], "pen": [38, 42, 55], "poster": [42, 32, 59]},
}
LEAVE_ONE_OUT = "--select", "leave_one_out"


@pytest.fixture
def searched(digits, tmp_path):
    return made_up_sweep(digits, tmp_path, "method=erm seed=0,1,2", leave_one_out=True, trials=5)


@pytest.fixture
def small(digits, tmp_path):
    runs = made_up_sweep(digits, tmp_path, "method=erm seed=0,1 data.target=pen", leave_one_out=True, trials=3)
    return {(run.keys["seed"], run.trial): run for run in runs if not run.is_fold}


def choices(folder, target, rule):
    ((group,),) = (study.groups for study in studies(find_runs(folder), []))
    return choose(group, target, rule)


def test_the_choices_are_domainbeds(searched, tmp_path, report):
    for rule, expected in DOMAINBED.items():
        found = {name: [64 * each.figure for each in choices(tmp_path, name, rule).values()] for name in DOMAINS}
        assert found == expected
        table = lines(report("--select", rule))
        assert table["method"] == [*DOMAINS, "average"] and list(table) == ["method", "erm"]
        means = [float(cell.split()[0]) for cell in table["erm"][:4]]
        assert means == pytest.approx([100 * fmean(each) / 64 for each in expected.values()], abs=0.051)


@pytest.mark.parametrize("rule", ["source", "leave_one_out"])
def test_the_targets_accuracy_has_no_say(small, tmp_path, rule):
    before = choices(tmp_path, "pen", rule)
    for path in (*tmp_path.rglob("metrics.jsonl"), *tmp_path.rglob("result.json")):
        records = list(map(json.loads, path.read_text().splitlines()))
        for record in records:
            record["target_by_domain"]["pen"] = 1 - record["target_by_domain"]["pen"]
            record["target_accuracy"] = fmean(record["target_by_domain"].values())
        path.write_text("\n".join(map(json.dumps, records)))
    after = choices(tmp_path, "pen", rule)
    assert len(before) == 2
    assert [(run.folder, step, 1 - figure) for run, step, figure in after.values()] == [
        (run.folder, step, figure) for run, step, figure in before.values()
    ]


def test_the_oracle_is_marked_as_a_bound_in_every_format(small, tmp_path, report):
    results = {key: json.loads((tmp_path / run.folder / "result.json").read_text()) for key, run in small.items()}
    best = fmean(100 * max(results[seed, trial]["target_accuracy"] for trial in range(3)) for seed in (0, 1))
    (cell,) = lines(report("--select", "oracle"))["erm"]
    assert cell.startswith(f"{best:.1f} ±") and cell == lines(report("--oracle"))["erm"][-1]
    mark = "a bound, not a result"
    assert mark in report("--select", "oracle").splitlines()[0]
    assert mark in report("--select", "oracle", "--format", "latex").split("\\caption")[1].splitlines()[0]
    rows = list(csv.DictReader(report("--select", "oracle", "--format", "csv").splitlines()))
    assert rows and all(mark in row["measure"] for row in rows)
    report("--select", "oracle", "--format", "html", "--no-models")
    assert f'alt="Accuracy out of domain, by the oracle ({mark})"' in (tmp_path / "report.html").read_text()


def test_a_seed_needs_every_trial(small, digits, tmp_path, report):
    assert "±" in lines(text := report())["erm"][0] and "with 3 trials" in text and "Warning" not in text
    made_up_sweep(digits, tmp_path, "method=erm seed=0 data.target=pen", leave_one_out=True, trials=4)
    assert lines(report())["erm"] == lines(report(*LEAVE_ONE_OUT))["erm"] == ["missing 1 of 2"]
    made_up_sweep(digits, tmp_path, "method=erm seed=1 data.target=pen", leave_one_out=True, trials=4)
    assert "±" in lines(report())["erm"][0]
    shutil.rmtree(tmp_path / small[1, 2].folder)
    assert lines(report())["erm"] == ["missing 1 of 2"]


def test_trials_that_are_one_run_in_some_seeds_are_not_missing(digits, tmp_path, report):
    settings = "method=erm seed=0,9,11 data.target=pen model.dropout=choice(0,0.1,0.5)"
    seeds = [run.keys["seed"] for run in made_up_sweep(digits, tmp_path, settings, trials=3, space="none")]
    assert len({seeds.count(seed) for seed in seeds}) > 1
    assert "±" in lines(text := report())["erm"][0] and "sweep gave: model.dropout=choice(0,0.1,0.5)" in text
    assert "missing" not in report("--by", "model.dropout")


def test_a_missing_fold_matters_only_to_its_own_rule(small, tmp_path, report):
    by_source = report()
    (tmp_path / small[0, 1].folds["neon"].folder / "result.json").unlink()
    assert report() == by_source
    assert lines(text := report(*LEAVE_ONE_OUT))["erm"] == ["missing 1 of 2"] and "1 of 24 runs have not" in text


def test_folds_that_are_shorter_than_their_run_are_missing(small, tmp_path, report):
    with (tmp_path / small[0, 1].folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "target_by_domain": {"pen": 1}}\n')
    assert lines(text := report(*LEAVE_ONE_OUT))["erm"] == ["missing 1 of 2"] and "some folds are missing" in text


def test_a_part_of_a_sweep_still_knows_its_trials_and_folds(small, digits, tmp_path, report, capsys, monkeypatch):
    whole = report(*LEAVE_ONE_OUT)
    monkeypatch.chdir(tmp_path / digits.name)
    assert main(["report", ".", *LEAVE_ONE_OUT]) == 0 and capsys.readouterr().out == whole
    assert list(choices(tmp_path / small[1, 2].folder, "pen", "leave_one_out")) == [1]
    assert main(["report", "erm/neon+pen"]) == 0 and "neon + pen" in capsys.readouterr().out


def test_an_averaged_model_is_judged_by_its_result_and_not_by_a_step(digits, tmp_path):
    runs = made_up_sweep(digits, tmp_path, "method=swad data.target=pen optim.lr=1,2,3,4", leave_one_out=True)
    runs = [run for run in runs if not run.is_fold]

    def final(run):
        return json.loads((tmp_path / run.folder / "result.json").read_text())["target_by_domain"]

    for source, fold in runs[2].folds.items():
        path = tmp_path / fold.folder / "result.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"target_by_domain": {source: 0.9, "pen": 0}}))
    (choice,) = choices(tmp_path, "pen", "leave_one_out").values()
    assert (choice.run.keys["optim.lr"], choice.figure) == (3, final(runs[2])["pen"])


def test_the_notes_say_whose_ranges_they_are_and_that_rows_had_other_trials(digits, tmp_path, report, capsys):
    made_up_sweep(digits, tmp_path, "method=erm data.target=pen")
    made_up_sweep(digits, tmp_path, "method=sfa_s data.target=pen", trials=3)
    text = report()
    assert "sfa_s: this is a random search, with 3 trials" in text and "not the same in every row: 1, 3" in text
    assert "from DomainBed: data.batch_per_domain, optim.lr." in text and "DomainBed's: sfa.gamma, sfa.sigma." in text
    assert main(["report", str(tmp_path), *LEAVE_ONE_OUT]) == 2 and "run the sweep again" in capsys.readouterr().err


@pytest.mark.usefixtures("warm_starts")
def test_a_trained_search_with_folds(digits, tmp_path, report, capsys):
    keys = "method=erm data.target=pen data.image_size=16 data.backend=torch optim.lr=loguniform(1e-3,3e-3)"
    keys += " data.batch_per_domain=12 augment.jitter=0"
    command = ["sweep", *short_run(digits, tmp_path), *keys.split(), "train.steps=120", "train.eval_every=30"]
    assert main([*command, "--trials", "2", *LEAVE_ONE_OUT]) == 0
    assert capsys.readouterr().out.endswith(
        f"8 runs are done. For the table: fastdg report {tmp_path} --select leave_one_out\n"
    )

    def curve(trial, *targets):
        folder = tmp_path / digits.name / f"erm{trial}" / "+".join(sorted(targets)) / "seed0"
        assert not {*targets} & {*json.loads((folder / "result.json").read_text())["sources"]}
        return [line["target_by_domain"][targets[0]] for line in metrics(folder) if "val_accuracy" in line]

    candidates = []
    for trial in (",trial=1", ""):
        held_out = zip(*(curve(trial, source, "pen") for source in ("collage", "neon", "poster")), strict=True)
        candidates += zip(map(fmean, held_out), curve(trial, "pen"), strict=True)
    _, expected = max(candidates, key=lambda pair: pair[0])
    assert len(set(candidates)) == 8 and lines(text := report(*LEAVE_ONE_OUT))["erm"] == [f"{100 * expected:.1f}"]
    assert "same images" not in text

    # A sweep that does not ask for folds takes up the runs that recorded their target.
    assert main([*command, "--trials", "3", "--list"]) == 0
    assert [line[:5] for line in capsys.readouterr().out.splitlines()] == ["done ", "done ", "to do"]


def test_a_step_that_is_chosen_within_a_methods_warm_up_is_noted(digits, tmp_path, capsys):
    made_up_sweep(digits, tmp_path, "method=ddaig ddaig.warmup=4 seed=0,1")
    early = sum(json.loads(file.read_text())["selected_step"] <= 4 for file in tmp_path.rglob("result.json"))
    assert main(["report", str(tmp_path)]) == 0 and 0 < early < 8
    assert f"in {early} of 8 runs the chosen step is in the warm-up" in capsys.readouterr().out
