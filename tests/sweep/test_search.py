"""Random search: what is drawn, and which runs that makes."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.config.presets import PRESETS
from fastdg.sweep.distributions import parse_distribution
from fastdg.sweep.manifest import editing_manifest, place
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import Recipe, load_recipe, parse_grid
from fastdg.sweep.search import draw, shipped_space

# From DomainBed's hparams_registry.py at commit b93c22a, for hparams_seed 7 and trial_seed 2.
SHARED = {"optim.lr": 4.45124e-05, "optim.weight_decay": 7.6134e-06, "model.dropout": 0.1, "data.batch_per_domain": 22}
DOMAINBED = {
    "pacs erm": SHARED,
    "pacs coral": SHARED | {"coral.gamma": 5.73024},
    "pacs mmd": SHARED | {"mmd.gamma": 5.73024},
    "pacs irm": SHARED | {"irm.lam": 7588.72, "irm.anneal": 26},
    "pacs vrex": SHARED | {"vrex.lam": 85202.5, "vrex.anneal": 14},
    "pacs erm++": SHARED | {"erm_plus_plus.head_lr": 4.70736e-05},
    "pacs groupdro": SHARED | {"groupdro.eta": 0.0293435},
    "pacs dann": SHARED
    | {"dann.lam": 0.767401, "dann.width": 815, "dann.depth": 3, "optim.beta1": 0.5}
    | {"dann.dropout": 0.5, "dann.discriminator_steps": 6, "dann.lr": 1.78186e-05, "dann.weight_decay": 1.72305e-05},
    "pacs mixup": SHARED | {"mixup.alpha": 0.990317},
    "pacs rsc": SHARED | {"rsc.feature_drop": 0.280145, "rsc.batch_drop": 0.470847},
    "pacs sagnet": SHARED | {"sagnet.lam": 2.04273},
    "pacs mldg": SHARED | {"mldg.beta": 0.195581},
    "pacs cdann": SHARED
    | {"cdann.lam": 0.767401, "cdann.width": 815, "cdann.depth": 3, "cdann.dropout": 0.5}
    | {"cdann.discriminator_steps": 6, "cdann.lr": 1.78186e-05, "cdann.weight_decay": 1.72305e-05, "optim.beta1": 0.5},
    "domainnet erm": SHARED | {"data.batch_per_domain": 18},
    "demo erm": {"optim.lr": 0.000231548, "data.batch_per_domain": 95},
}


@pytest.fixture
def plan(digits):
    def planned(settings, config="demo", leave_one_out=False, **search):
        grid = parse_grid([f"data.root={digits}", "data.target=pen", *settings.split()])
        return plan_runs(Recipe([config], **search), grid, None, leave_one_out)

    return planned


def samples(key, text, count=3000):
    distribution, generator = parse_distribution(key, [text]), np.random.RandomState(0)
    return [distribution.draw(generator) for _ in range(count)]


@pytest.mark.parametrize("case", DOMAINBED)
def test_a_trial_has_domainbeds_own_values(case):
    name, method = case.split()
    space = shipped_space(load_config(name, [f"method={method}"]), None)
    drawn = {key: float(text) for key, text in draw(space, seed=2, trial=7).items()}
    assert drawn == pytest.approx(DOMAINBED[case], rel=1e-5)
    assert {each.source for each in space.values()} == {"DomainBed"}


@pytest.mark.slow
def test_every_method_loads_with_its_draws():
    for method in PRESETS:
        space = shipped_space(load_config("pacs", [f"method={method}"]), None)
        drawn = draw(space, seed=0, trial=1)
        config = load_config("pacs", [f"method={method}", *(f"{key}={text}" for key, text in drawn.items())])
        assert config.optim.lr == float(drawn["optim.lr"])
        assert ("dcaug.lam" in space) == ("dcaug" in method) and ("sfa.sigma" in space) == ("sfa" in method)


def test_the_shipped_space_suits_the_config():
    assert shipped_space(load_config("pacs_sfa"), None)["optim.lr"].source == "fastdg"  # SGD
    assert not {"optim.lr", "data.batch_per_domain"} & set(shipped_space(load_config("auto"), None))
    for name in ("camelyon17", "iwildcam", "fmow", "rxrx1"):
        assert "data.batch_per_domain" not in shipped_space(load_config(name), None)
    moved = shipped_space(load_config("domainnet", ["data.root=/elsewhere"]), "data/domain_net")
    assert str(moved["data.batch_per_domain"].distribution) == "loguniform(8,31)"


def test_the_distributions_are_scipys():
    for text, reference in (
        ("loguniform(1e-5,1e-2)", stats.loguniform(1e-5, 1e-2)),
        ("uniform(2,5)", stats.uniform(2, 3)),
    ):
        assert stats.kstest(list(map(float, samples("optim.lr", text))), reference.cdf).pvalue > 0.01
    chosen = Counter(samples("mixstyle.layers", "choice([a,b], c, null)"))
    assert set(chosen) == {"[a,b]", "c", "null"} and stats.chisquare(list(chosen.values())).pvalue > 0.01


def test_a_whole_number_key_gets_both_ends():
    even, falling = (Counter(samples("dann.depth", f"{kind}(1,4)")) for kind in ("uniform", "loguniform"))
    assert set(even) == set(falling) == set("1234") and stats.chisquare(list(even.values())).pvalue > 0.01
    expected = [3000 * math.log((n + 1) / n, 5) for n in range(1, 5)]
    assert stats.chisquare([falling[n] for n in "1234"], expected).pvalue > 0.01


def test_trial_0_is_the_defaults_and_more_trials_only_add_runs(plan, tmp_path):
    def placed(settings, **search):
        runs = plan(settings, **search)
        with editing_manifest(tmp_path) as entries:
            place(runs, entries, tmp_path)
        return {run.folder.partition("/")[2]: run.keys for run in runs}

    plain, three, five = (placed("method=erm seed=0,1", trials=count) for count in (None, 3, 5))
    assert list(three) == [f"erm{trial}/pen/seed{seed}" for seed in (0, 1) for trial in ("", ",trial=1", ",trial=2")]
    assert plain.items() < three.items() < five.items()
    assert len({keys["optim.lr"] for keys in five.values()}) == 1 + 2 * 4
    entries = json.loads((tmp_path / "sweep.json").read_text())["runs"].values()
    assert sorted(draw["trial"] for entry in entries for draw in entry.get("draws", ())) == [1, 1, 2, 2, 3, 3, 4, 4]


def test_another_key_method_or_target_changes_no_draw(plan):
    alone = {run.trial: run.keys["optim.lr"] for run in plan("method=erm seed=3", trials=3)}
    runs = plan("method=coral,sfa_s seed=1,3 augment.gray=uniform(0,1) data.target=neon,pen", trials=3)
    assert {(run.trial, run.keys["optim.lr"]) for run in runs if run.keys["seed"] == 3} == set(alone.items())
    assert len({run.keys["augment.gray"] for run in runs}) == 1 + 2 * 2


def test_given_keys_win_over_the_shipped_space(plan):
    runs = plan("method=coral optim.lr=0.5,0.25 coral.gamma=uniform(20,30) dcaug.lam=uniform(0,1)", trials=3)
    assert [run.keys["optim.lr"] for run in runs] == [0.5, 0.25] * 3 and {run.keys["dcaug.lam"] for run in runs} == {
        0.5
    }
    assert all(20 <= run.keys["coral.gamma"] <= 30 and run.keys["data.batch_per_domain"] != 14 for run in runs[2:])
    only = plan("method=erm objective.name=a.py:A objective.options.weight=uniform(2,3)", trials=3, space="none")
    assert {(run.keys["optim.lr"], run.keys["data.batch_per_domain"]) for run in only} == {(1e-3, 14)}
    assert only[0].keys["objective.options"] is None and 2 < float(only[1].keys["objective.options"]["weight"]) < 3


def test_a_key_that_only_some_trials_use_is_kept_for_them(plan):
    keys = "method=erm optim.schedule=choice(step,cosine) optim.step_size=50 optim.step_factor=uniform(0.4,0.6)"
    runs = plan(keys, trials=12, space="none")
    assert {run.keys["optim.schedule"] for run in runs} == {"constant", "step", "cosine"}
    for run in runs:
        is_stepped = run.keys["optim.schedule"] == "step"
        assert (run.keys["optim.step_size"] == 50) == (0.4 <= run.keys["optim.step_factor"] <= 0.6) == is_stepped


def test_trials_that_come_out_the_same_are_one_run(plan):
    runs = plan("method=erm model.dropout=choice(0,0.5)", trials=9, space="none")
    assert [run.keys["model.dropout"] for run in runs] == [0, 0.5]
    assert sorted(each.trial for run in runs for each in run.draws) == list(range(1, 9))


def test_a_search_in_a_sweep_file(digits, tmp_path, capsys):
    (file := tmp_path / "mine.yaml").write_text(
        "configs: [demo]\ntrials: 3\nspace: none\ngrid:\n  data.target: pen\n  optim.lr: 0.5\n"
        "arms:\n- name: mine\n  grid:\n    method: erm\n    optim.lr: loguniform(1, 2)\n"
    )
    runs = plan_runs(load_recipe(str(file)), {"data.root": [str(digits)]}, None)
    assert runs[0].keys["optim.lr"] == 0.5 and [1 < run.keys["optim.lr"] < 2 for run in runs[1:]] == [True] * 2
    command = [str(file), f"data.root={digits}", f"out={tmp_path}/out", "--list"]
    assert main(["sweep", *command, "--trials", "4"]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[-1].endswith("mine,trial=3/pen/seed0") and "optim.lr=loguniform(1,2) (given)" in err
    assert main(["forecast", *command]) == 2 and "no random search" in capsys.readouterr().err
    file.write_text("configs: [demo]\ntrials: 3\ngrid: {optim.lr: loguniform(1,2)}")  # YAML splits it at the comma
    assert main(["sweep", *command]) == 2 and "put it in quotes" in capsys.readouterr().err
    file.write_text("configs: [demo]\ntrials: many")
    assert main(["sweep", *command]) == 2 and "`trials` must be a whole number" in capsys.readouterr().err


def test_a_name_with_parentheses_is_still_a_name():
    assert parse_grid(["data.target=site(a),site(b)"]) == {"data.target": ["site(a)", "site(b)"]}
    assert parse_distribution("data.target", ["site(a)", "site(b)"]) is None


def test_two_targets_share_a_fold(plan):
    runs = plan("method=erm data.target=collage,neon,pen,poster", leave_one_out=True, trials=2)
    assert Counter((run.trial, run.is_fold) for run in runs) == {
        (0, False): 4,
        (0, True): 6,
        (1, False): 4,
        (1, True): 6,
    }
    for run in runs:
        assert run.is_fold or len(run.folds) == 3
        for source, fold in run.folds.items():
            assert fold.keys == run.keys | {"data.target": sorted([source, run.keys["data.target"]])}


def test_a_fold_keeps_its_targets_own_settings_and_sources(plan, tmp_path):
    (file := tmp_path / "mine.yaml").write_text("base: demo\nrows: [{when: {data.target: pen}, set: {optim.lr: 0.5}}]")
    run, *folds = plan("data.sources=[neon,poster]", str(file), leave_one_out=True)
    configs = [load_config(fold.config, fold.arguments) for fold in folds]
    assert [(each.data.targets, each.data.sources, each.optim.lr) for each in configs] == [
        (["neon", "pen"], ["poster"], 0.5),
        (["pen", "poster"], ["neon"], 0.5),
    ]
    assert list(run.folds) == ["neon", "poster"]
    assert len(plan("data.target=pen,neon", str(file), leave_one_out=True)) == 2 + 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optim.lr=uniform(1,2)", "Add --trials N"),
        ("--space none", "Add --trials N"),
        ("--trials 0", "at least 1"),
        ("--trials 100001", "limit of 100,000"),
        ("--trials 2 --space none", "no key to draw"),
        ("--trials 2 optim.lr=log_uniform(1,2)", "Did you mean 'loguniform'?"),
        ("--trials 2 optim.lrr=uniform(1,2)", "Did you mean 'optim.lr'?"),
        ("--trials 2 optim.lr=uniform(2,1)", "the lower one first"),
        ("--trials 2 optim.lr=uniform(1,inf)", "finite"),
        ("--trials 2 optim.lr=uniform(1)", "needs two numbers"),
        ("--trials 2 optim.lr=uniform(1,2),3", "is not one distribution"),
        ("--trials 2 optim.lr=3,uniform(1,2)", "is not one distribution"),
        ("--trials 2 optim.lr=uniform(1,2", "is not one distribution"),
        ("--trials 2 optim.lr=choice()", "must be a number"),
        ("--trials 2 optim.weight_decay=loguniform(0,1)", "must begin above 0"),
        ("--trials 1 dcaug.lam=uniform(0,1.01)", "from 0 to 1"),
        ("--trials 2 irm.anneal=uniform(0.5,3)", "whole number"),
        ("--trials 2 optim.name=uniform(1,2)", "Use choice"),
        ("--trials 1 optim.name=choice(adam,sdg)", "Did you mean 'sgd'?"),
        ("--trials 2 model.name=choice(a,b)", "List them"),
        ("--trials 2 seed=uniform(0,9)", "List them"),
        ("--trials 2 data.threads=choice(1,2)", "does not change what a run learns"),
        ("--select leave_one_out data.target=null", "needs a target"),
        ("--select leave_one_out data.sources=pen", "needs two besides the target"),
        ("--select leave_one_out train.steps=auto", "Give it a number"),
        ("--select leave_one_out model.name=auto model.pretrained=true", "model.name is auto here"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(digits, tmp_path, capsys, arguments, message):
    assert main(["sweep", "demo", f"data.root={digits}", f"out={tmp_path}/out", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
