"""Unbalanced classes: how they are drawn, and what selects a step."""

import json
import shutil

import numpy as np
import pytest

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.data.index.building import build_index
from fastdg.data.loading.sampling import Sampler, chances
from fastdg.data.split import split_index
from fastdg.recipe.auto.for_data import balance_keys
from tests.support.images import write_tree
from tests.support.runs import metrics, short_run, train
from tests.support.using import printed

SIZES = {"x/a": 60, "x/b": 6, "x/c": 6, "y/a": 20, "y/b": 5}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    files = [f"{folder}/{n}.png" for folder, size in SIZES.items() for n in range(size)]
    return write_tree(tmp_path_factory.mktemp("skewed"), files)


def prepared(root, keys=""):
    config = load_config("demo", [f"data.root={root}", "data.target=null", "data.split=stratified", *keys.split()])
    index = build_index(root, config.data)
    return config, index, split_index(index, config.data, 0)


@pytest.mark.parametrize("balance", ["none", "classes"])
def test_the_steps_and_the_probe_weigh_the_images_alike(skewed, balance):
    config, index, split = prepared(skewed, f"data.balance={balance} data.batch_per_domain=500")
    rows = np.concatenate(list(split.train.values()))
    drawn = np.concatenate([Sampler(config, index, split).request(step).rows for step in range(1, 40)])
    chance = chances(index, rows, balance == "classes")
    assert np.bincount(drawn, minlength=len(index.files))[rows] / len(drawn) == pytest.approx(chance, rel=0.3)
    by_class = (
        [1 / 6 + 1 / 4, 1 / 6 + 1 / 4, 1 / 6] if balance == "classes" else [48 / 116 + 0.4, 5 / 116 + 0.1, 5 / 116]
    )
    assert np.bincount(index.label[rows], chance) == pytest.approx(by_class)


def test_auto_balances_only_when_the_counts_call_for_it(skewed, digits):
    found = [balance_keys(*prepared(root)[::2]) for root in (skewed, digits)]
    assert [list(keys.values()) for keys in found] == [["classes", "balanced_accuracy", 50], ["none", "accuracy", 50]]


@pytest.mark.slow
def test_each_figure_selects_its_own_best_step(digits, tmp_path, capsys):
    figures = {
        "accuracy": lambda line: line["val_accuracy"],
        "balanced_accuracy": lambda line: line["val_balanced_accuracy"],
        "macro_f1": lambda line: line["val_macro_f1"],
        "worst_domain": lambda line: min(line["val_by_domain"].values()),
        "loss": lambda line: -line["val_loss"],
    }
    steps = set()
    for name, figure in figures.items():
        keys = f"method=erm data.image_size=16 train.steps=24 optim.lr=3e-3 train.select_by={name}"
        result = train(digits, tmp_path / name, keys)
        best = max((line for line in metrics(tmp_path / name) if "val_loss" in line), key=figure)
        assert (result["selected_step"], result["val_score"]) == (best["step"], pytest.approx(figure(best)))
        steps.add(best["step"])
    assert len(steps) > 1 and "is no forecast" in capsys.readouterr().out
    assert "out of domain, macro F1" in printed(capsys, "report", tmp_path)


@pytest.mark.slow
def test_a_small_domain_counts_in_proportion(skewed, tmp_path):
    result = train(skewed, tmp_path, "method=erm data.target=null data.split=stratified train.full_weight_at=10")
    x, y = result["val_by_domain"].values()
    assert x != y and result["val_score"] == pytest.approx((x + 0.5 * y) / 1.5)


@pytest.mark.slow
def test_a_run_from_before_these_keys_goes_on_without_them(skewed, tmp_path):
    keys = [*short_run(skewed, tmp_path), "method=erm", "data.target=null", "data.split=stratified"]
    assert main(["train", *keys]) == 0
    shutil.rmtree(tmp_path / "checkpoints")
    lines = (tmp_path / "config.yaml").read_text().splitlines(keepends=True)
    (tmp_path / "config.yaml").write_text("".join(line for line in lines if "balance:" not in line))
    before = json.loads((tmp_path / "result.json").read_text())
    assert main(["train", *keys, "data.balance=auto"]) == 0
    assert json.loads((tmp_path / "result.json").read_text()) == before
    assert "balance:" not in (tmp_path / "config.yaml").read_text()
