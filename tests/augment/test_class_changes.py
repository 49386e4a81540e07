"""`auto` leaves out the operations that change a class, and keeps those that only make an image harder."""

import json

import numpy as np
import pytest
from PIL import ImageDraw

from fastdg.augment.policies import draw_policy
from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.schema import AugmentConfig
from fastdg.data.copies import copy_sets
from fastdg.data.index.building import build_index
from fastdg.data.split import split_index
from fastdg.recipe.auto.augmentation import augmentation_keys
from fastdg.run import Run
from tests.support.sides import SMALL, command, save, scene
from tests.support.using import printed

pytestmark = pytest.mark.usefixtures("cache")
USUAL = {"augment.flip": 0.5, "augment.jitter": 0.3, "augment.gray": 0.1, "augment.exclude": None}


def arrow(pen, label, x, y, r):
    r = r if label else -r
    pen.polygon([(x + r, y), (x - r, y - r), (x - r, y + r)], "white")


def cross(pen, label, x, y, r):
    for across, down in [[(r, 0), (0, r)], [(r, r), (r, -r)]][label]:
        pen.line([x - across, y - down, x + across, y + down], "white", 2)


def lamp(pen, label, x, y, r):
    pen.ellipse([x - r, y - r, x + r, y + r], ["red", "lime"][label])


def shape(pen, label, x, y, r):
    [pen.ellipse, pen.rectangle][label]([x - r, y - r, x + r, y + r], "white")


def drawn(root, draw, domains="ab"):
    rng = np.random.default_rng(0)
    for number, domain in enumerate(domains):
        for n in range(80):
            image = scene(100 * number + n, 32).point(lambda level: level // 3)
            draw(ImageDraw.Draw(image), n % 2, *rng.integers(13, 19, 2), rng.integers(7, 11))
            save(image, root / domain / "xy"[n % 2] / f"{n}.png")
    return root


def keys_for(root, *settings):
    config = load_config("custom", ["data.copies=identical", *settings])
    index = build_index(root, config.data)
    return augmentation_keys(config, index, split_index(index, config.data, 0))


@pytest.mark.slow
@pytest.mark.parametrize("domains", ["a", "ab"])
def test_only_what_changes_the_class_is_left_out(tmp_path, domains):
    def changes(draw, *settings):
        found = keys_for(drawn(tmp_path / draw.__name__, draw, domains), *settings)
        return {key.partition(".")[2]: value for key, value in found.items() if value != USUAL[key]}

    assert changes(arrow) == {"flip": 0, "exclude": ["Rotate"]}
    assert changes(cross) == {"exclude": ["Rotate"]}
    of_colour = ["AutoContrast", "Color", "Equalize", "Gray", "Solarize"]
    assert changes(lamp) == {"jitter": 0, "gray": 0, "exclude": of_colour}
    assert changes(shape) == {}
    assert changes(arrow, "augment.flip=0.5", "method=erm") == {}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["photo", "sketch"])
def test_pacs_keeps_everything(pacs_mini, target):
    assert keys_for(pacs_mini, f"data.target={target}") == USUAL


def test_drawings_of_one_shape_are_no_copies(tmp_path):
    index = build_index(drawn(tmp_path, arrow, "abc"))
    assert len(set(copy_sets(index, np.arange(240), "near"))) >= 0.9 * 240


@pytest.mark.slow
def test_the_target_has_no_say(tmp_path):
    assert keys_for(drawn(drawn(tmp_path, arrow, "abc"), shape, "a"), "data.target=b,c") == USUAL


@pytest.mark.slow
def test_a_run_tells_left_from_right_and_says_what_it_left_out(tmp_path, capsys, caplog):
    root, keys = drawn(tmp_path / "data", arrow, "abc"), f"{SMALL} data.target=c data.batch_per_domain=8"
    printed(capsys, *command("custom", root, tmp_path / "run", f"{keys} train.steps=150"))
    assert "Flip, Rotate would confuse the classes x, y" in caplog.text
    assert Run(tmp_path / "run").keys["augment.exclude"] == ["Rotate"]
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["target_accuracy"] > 0.85 and "Rotate" not in result["wider_by_operation"]


@pytest.mark.parametrize(
    ("policy", "space"), [("trivial", "wider"), ("randaugment", "wide"), ("autoaugment", "default")]
)
def test_an_excluded_operation_is_never_drawn(policy, space):
    def operations(exclude):
        stages = draw_policy(
            AugmentConfig(policy=policy, space=space, exclude=exclude), 32, 2000, np.random.default_rng(0)
        )
        return {op for stage in stages for op in stage.ops}

    assert operations(["Rotate", "Solarize"]) == operations(None) - {"Rotate", "Solarize"}
    assert operations(sorted(operations(None))) == {"Identity"}
    with pytest.raises(UserError, match="Did you mean 'Rotate'"):
        operations(["rotate"])
