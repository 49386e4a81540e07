from collections import Counter

import numpy as np
import pytest

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.split import UNSEEN, hold_out, say_which, split_index
from tests.support.images import write_tree


def test_holdout_is_the_authors_file_for_file(pacs_mini, pacs_holdout):
    index = build_index(pacs_mini)
    for seed, theirs in pacs_holdout.items():
        for target in ("cartoon", None):
            split = split_index(index, DataConfig(target=target), int(seed))
            for domain, held in theirs.items():
                everything = {file for file in index.files if file.startswith(f"{domain}/")}
                held = {f"{domain}/{file}" for file in held}
                rest = (split.target if domain == target else split.train)[domain]
                assert {index.files[row] for row in rest} == everything - held
                assert domain == target or {index.files[row] for row in split.validation[domain]} == held


def test_seed_0_of_domain_0_shuffles_with_domainbeds_number():
    order = list(range(14))
    np.random.RandomState(894182419).shuffle(order)
    assert [part.tolist() for part in hold_out(14, 0, 0, 0.2)] == [order[:2], order[2:]]


def official(tmp_path, parts, **keys):
    """The parts that each of the split's three sets comes from."""
    write_tree(tmp_path, [f"{folder}/{kind}/{n}.png" for folder in parts for kind in "ab" for n in range(5)])
    config = DataConfig(split="official", **keys)
    index = build_index(tmp_path, config)
    split = split_index(index, config, 0)
    say_which(split)
    sets = split.train, split.validation, split.target
    return [Counter(index.files[row].rsplit("/", 2)[0] for rows in part.values() for row in rows) for part in sets]


def test_the_official_split_is_dassls(tmp_path):
    vlcs = [f"{domain}/{part}" for domain in "xy" for part in ("train", "crossval", "test", "full")]
    assert official(tmp_path / "vlcs", vlcs, target="y") == [{"x/train": 10}, {"x/crossval": 10}, {"y/test": 10}]
    digits = ["x/train", "x/val", "y/train", "y/val"]
    assert official(tmp_path / "digits", digits, target="y") == [
        {"x/train": 10},
        {"x/val": 10},
        {"y/train": 10, "y/val": 10},
    ]
    domainnet = ["x/train", "x/test", "y/train", "y/test"]
    assert official(tmp_path / "domainnet", domainnet, target="y") == [{"x/train": 10}, {"x/test": 10}, {"y/test": 10}]


def test_a_domain_without_parts_is_split_as_in_domainbed(tmp_path, caplog):
    caplog.set_level("INFO")
    assert official(tmp_path, ["x/train", "x/val", "y", "z"], target="z") == [
        {"x/train": 10, "y": 8},
        {"x/val": 10, "y": 2},
        {"z": 8},
    ]
    assert "no official split in y, z" in caplog.text


def test_choosing_sources_and_targets_leaves_each_domains_split_as_it_was(digits):
    def files(**keys):
        index = build_index(digits, DataConfig(**keys))
        split = split_index(index, DataConfig(**keys), 3)
        return [
            {name: [index.files[row] for row in rows] for name, rows in part.items()}
            for part in (split.train, split.target)
        ]

    everything, _ = files()
    train, target = files(sources=["poster"], target=["collage", "pen"])
    assert list(train) == ["poster"] and train | target == {
        name: everything[name] for name in ("collage", "pen", "poster")
    }


def test_a_class_that_only_the_target_has_is_not_in_the_model(tmp_path, caplog):
    files = [f"{folder}/{n}.png" for folder in ("x/bee", "x/cat", "y/ant", "y/cat") for n in range(5)]
    split = split_index(build_index(write_tree(tmp_path, files)), DataConfig(target="y"), 0)
    assert split.classes == ["bee", "cat"] and split.label[::5].tolist() == [0, 1, UNSEEN, 1]
    assert "only the target has the classes ant" in caplog.text


@pytest.mark.parametrize(
    ("folders", "target", "message"),
    [
        ({"x/a": 5, "x/b": 5}, "x", "no domain is left"),
        ({"x/a": 5, "x/b": 5, "y/a": 4}, None, "'y' has too few images"),
        ({"x/a": 5, "y/b": 5}, "y", "one class"),
    ],
)
def test_what_cannot_be_split_is_explained(tmp_path, folders, target, message):
    write_tree(tmp_path, [f"{folder}/{n}.png" for folder, count in folders.items() for n in range(count)])
    with pytest.raises(UserError, match=message):
        split_index(build_index(tmp_path), DataConfig(target=target), 0)
