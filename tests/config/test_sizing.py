import json

import pytest

from fastdg.cli import main
from fastdg.config import load_config, sizing
from fastdg.config.sizing import FROM_SOURCES, sized_for
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import Recipe


def sizes(config):
    return config.train.steps, config.train.eval_every, config.teacher.decay, config.sfa.warmup


@pytest.mark.parametrize(
    ("images", "keys", "expected"),
    [
        ([2000, 2000, 2001], [], (2600, 130, 1 - 1 / 260, 260)),  # 40 × 6,001 / 96 = 2,500.4
        ([20], [], (300, 15, 1 - 1 / 30, 30)),
        ([10**6] * 5, [], (15_000, 750, 1 - 1 / 1500, 1500)),
        ([20], ["sfa.warmup=7", "teacher.decay=0.5"], (300, 15, 0.5, 7)),
    ],
)
def test_the_length_follows_the_data(images, keys, expected):
    assert sizes(sized_for(load_config("custom", keys), images)) == pytest.approx(expected)


def test_the_other_keys_follow_a_length_that_is_given():
    config = load_config("custom", ["train.steps=1000"])
    assert sizes(config) == (1000, 50, 0.99, 100) and set(config.unsized) == set(FROM_SOURCES)
    assert sizes(load_config("custom", ["train.steps=1"])) == (1, 1, 0, 0)


@pytest.mark.slow
def test_a_sized_run_is_stored_resumed_and_planned_with_its_numbers(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sizing, "MOST_STEPS", 3)
    keys = {"data.root": digits, "data.target": "pen", "model.name": "digits_cnn", "model.pretrained": "false"}
    keys |= {"data.image_size": 16, "data.batch_per_domain": 2}
    command = ["train", "custom", f"out={tmp_path}", *(f"{key}={value}" for key, value in keys.items())]
    assert main(command) == 0 and "sized for this data: train.steps=3" in capsys.readouterr().err
    assert main(command) == 0 and "already holds this run" in capsys.readouterr().err
    assert main(["train", str(tmp_path / "config.yaml"), "train.steps=4"]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 4
    (run,) = plan_runs(Recipe(["custom"]), {key: [str(value)] for key, value in keys.items()}, None)
    assert (run.keys["train.steps"], run.keys["train.eval_every"]) == (3, 1)
