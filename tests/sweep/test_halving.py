"""Sweeps that do not train every run to its end: --halving, and SWAD's protocol."""

import json
import random
import shutil

import pytest

import fastdg
from fastdg.cli import main
from fastdg.config import load_config
from fastdg.config.checks import as_given
from fastdg.run import Run
from fastdg.run.differences import in_effect
from fastdg.run.stop import read_stop
from fastdg.sweep.halving import END, rungs_of, standing
from fastdg.sweep.jobs import Job
from tests.support.reports import lines
from tests.support.runs import metrics, outcome_of

SMALL = "method=erm data.image_size=16 train.device=cpu data.backend=torch data.target=pen train.precision=fp32"


@pytest.mark.parametrize(
    ("settings", "rungs"),
    [
        ("method=erm", (600, 1800)),
        ("method=irm irm.anneal=599", (600, 1800)),
        ("method=irm irm.anneal=600", (0, 1800)),
        ("method=vrex vrex.anneal=2000", (0, 0)),
        ("method=irm irm.anneal=9000", (600, 1800)),  # it never starts
        ("method=erm irm.anneal=2000", (600, 1800)),
        ("method=sfa_a sfa.warmup=700", (0, 1800)),
        ("method=teach_dcaug", (0, 1800)),
        ("method=dcaug_label", (600, 1800)),
        ("method=erm train.eval_every=5000", (0, 0)),
    ],
)
def test_a_trial_is_judged_at_an_evaluation_once_its_method_acts(settings, rungs):
    assert rungs_of(in_effect(as_given(load_config("pacs", settings.split())))) == rungs


@pytest.mark.parametrize("option", ["irm_penalty_anneal_iters", "eqrm_burnin_iters", "iters", "my_warmup"])
def test_so_is_a_class_of_domainbeds_or_of_ones_own(option):
    used = in_effect(as_given(load_config("pacs", ["method=erm"])))
    assert rungs_of(used | {"objective.options": {option: "912.5", "lambda": "3000"}}) == (0, 1800)


def test_the_rounds_do_not_depend_on_the_order_in_which_trials_arrive(tmp_path):
    generator = random.Random(0)
    trials = [Job(str(n), tmp_path, [], 90, rungs=(10, 30) if n < 18 else (0, 30)) for n in range(20)]
    scores = {(trial.name, step): generator.random() for trial in trials for step in (10, 30)}
    second = [*sorted(map(str, range(18)), key=lambda name: -scores[name, 10])[:6], "18", "19"]
    expected = set(sorted(second, key=lambda name: -scores[name, 30])[:2])
    for _ in range(5):
        reached = {trial.name: 0 for trial in trials}

        def merit(trial, step, reached=reached):
            return scores[trial.name, step] if reached[trial.name] >= step else None

        while END not in (now := standing(trials, merit)).goals.values():
            name = generator.choice(list(now.goals))
            reached[name] = now.goals[name]
        assert now.goals.keys() == expected
        assert now.cut == {name: 30 if name in second else 10 for name in reached.keys() - expected}


@pytest.mark.slow
def test_halving_resumes_the_better_trials_exactly(digits, tmp_path, capsys, warm_starts):
    rates = "optim.lr=1e-6,1e-5,1e-3,3e-3,1e-2"
    out, keys = tmp_path / "out", f"{SMALL} {rates} train.steps=27 train.eval_every=3"
    command = ["sweep", "demo", f"data.root={digits}", f"out={out}", *keys.split()]
    assert main([*command, "--halving", "--per-gpu", "2"]) == 0
    folders = sorted(out.glob("*/*/pen/seed0"))
    stops = {folder: stop.step for folder in folders if (stop := read_stop(folder))}
    assert sorted(stops.values()) == [3, 3, 3, 9] and not list(out.rglob("checkpoints"))
    assert all(metrics(folder)[-1]["step"] == step for folder, step in stops.items())
    (winner,) = set(folders) - stops.keys()
    assert (winner / "log.txt").read_text().count("resuming") == 2

    capsys.readouterr()
    assert main(["report", str(out)]) == 0
    table, warnings = capsys.readouterr()
    assert float(lines(table)["erm"][0]) == pytest.approx(100 * Run(winner).result.target_accuracy, abs=0.051)
    assert "halving stopped 4 of 5 runs" in table and "not DomainBed's full protocol" in table
    assert "not finished" not in table + warnings
    logs = [(folder / "log.txt").read_bytes() for folder in folders]
    assert main([*command, "--halving"]) == 0 and [(folder / "log.txt").read_bytes() for folder in folders] == logs

    assert main(["train", str(winner / "config.yaml"), f"out={tmp_path}/alone"]) == 0
    assert outcome_of(tmp_path / "alone") == outcome_of(winner)

    assert main(command) == 0 and not list(out.rglob("stopped.json")) and not list(out.rglob("previous"))

    def best(folder, step):
        found = (line for line in metrics(folder) if "val_loss" in line and line["step"] <= step)
        return max((line["val_score"], -line["val_loss"]) for line in found)

    went_on = sorted(folders, key=lambda folder: best(folder, 3))[-2:]
    assert {stops.get(folder) for folder in went_on} == {9, None}
    assert max(went_on, key=lambda folder: best(folder, 9)) == winner


def test_trials_that_have_trained_the_same_so_far_share_a_place(tmp_path):
    trials = [Job(name, tmp_path, [], 90, rungs=(10, 30)) for name in ("a1", "a2", "b1")]
    assert standing(trials, lambda trial, _: trial.name[0] == "a") == ({"a1": END, "a2": END}, {"b1": 10})


@pytest.mark.slow
def test_twins_are_each_judged_in_their_own_row_and_train_once(digits, tmp_path, capsys, warm_starts):
    keys = f"{SMALL} data.root={digits} train.steps=27 train.eval_every=3 train.log_every=3 teacher.decay=0.5"
    keys += " data.batch_per_domain=6 method=teach_dcaug,dcaug_label optim.lr=2e-2,1e-2,5e-3,3e-3,2e-3,1e-3"
    assert main(["sweep", "demo", *keys.split(), f"out={tmp_path}", "--halving", "--per-gpu", "2"]) == 0
    for method in ("teach_dcaug", "dcaug_label"):
        found = [len(list(tmp_path.glob(f"*/{method}*/*/*/{name}.json"))) for name in ("result", "stopped")]
        assert found == [1, 5]
    logs = "".join(file.read_text() for file in tmp_path.rglob("log.txt"))
    assert logs.count("step 3/27  loss") == 6 and "by itself" not in logs
    assert main(["report", str(tmp_path)]) == 0 and "missing" not in capsys.readouterr().out


@pytest.mark.slow
def test_swads_protocol_searches_on_the_first_seed_only(digits, tmp_path, capsys, warm_starts):
    out, keys = tmp_path / "out", dict(each.split("=") for each in f"{SMALL} train.steps=4".split())
    command = ["sweep", "demo", f"data.root={digits}", f"out={out}", *map("=".join, keys.items()), "seed=2,3,4"]
    assert main([*command, "--space", "swad", "--list"]) == 0
    assert [line[:5] for line in capsys.readouterr().out.splitlines()] == ["to do"] * 18 + ["later"] * 2

    keys |= {"model.dropout": 0, "optim.weight_decay": 0, "optim.lr": [1e-7, 3e-3, 1e-2], "seed": [2, 3, 4]}
    runs = fastdg.fit_many("demo", keys, data=digits, out=out, space="swad", progress=False)
    first, later = runs[:3], runs[3:]
    best = max(first, key=lambda run: run.result.val_score)
    assert [run.keys["seed"] for run in runs] == [2, 2, 2, 3, 4] and len(list(out.rglob("log.txt"))) == 5
    assert {(run.keys["optim.lr"], run.keys["data.batch_per_domain"]) for run in later} == {(best.keys["optim.lr"], 32)}
    assert main(["report", str(out)]) == 0
    table = capsys.readouterr().out
    mean = sum(100 * run.result.target_accuracy for run in (best, *later)) / 3
    assert float(lines(table)["erm"][0].split()[0]) == pytest.approx(mean, abs=0.051)
    assert "as in SWAD's protocol" in table and "not finished" not in table

    # A better run from another command does not take the later seeds' place.
    other = shutil.copytree(best.path, out / "other")
    (other / "config.yaml").write_text((best.path / "config.yaml").read_text().replace("beta2: 0.999", "beta2: 0.9"))
    (other / "result.json").write_text(json.dumps({**best.result, "val_score": 1.0}))
    assert main(["report", str(out)]) == 0 and "missing" not in capsys.readouterr().out

    # While a setting that might win is unfinished, no seed counts.
    (next(run for run in first if run is not best).path / "result.json").unlink()
    assert main(["report", str(out)]) == 0 and "missing 3 of 3" in capsys.readouterr().out
    assert sum("follows" in each for each in json.loads((out / "sweep.json").read_text())["runs"].values()) == 6


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--halving --select leave_one_out optim.lr=1e-3,1e-4", "cannot go with --select leave_one_out"),
        ("--halving train.steps=auto train.minutes=1", "train.steps is auto here"),
        ("--space swad --trials 3", "Leave out --trials"),
        ("--space swad --select leave_one_out", "cannot go with --select leave_one_out"),
    ],
)
def test_what_cannot_go_together(digits, tmp_path, capsys, words, said):
    assert main(["sweep", "demo", f"data.root={digits}", f"out={tmp_path}/out", *SMALL.split(), *words.split()]) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()
