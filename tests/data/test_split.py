import hashlib
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.split import UNSEEN, hold_out, say_which, split_index
from tests.support.images import write_tree

# The DCAug authors' code was run on 40 files of each class and domain of PACS. For seeds 0 and 1, these are digests
# of the places that it held out, among each domain's files in the order of torchvision's ImageFolder.
HELD_OUT = {
    "art_painting": ("a2b5b2dc7e6e", "83d708a1abf3"),
    "cartoon": ("9bab477f26f3", "961420d605af"),
    "photo": ("b64215c3ef03", "1d51cc25a8d0"),
    "sketch": ("c5f71a47343d", "dfc8f47b2bb5"),
}
CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
NAMES = ("pic_{:03}.jpg", "056_{:04}.jpg", "{}.png", "n021_{}.jpg", "n021_{}-2.png")  # as PACS names its files


def test_holdout_is_the_authors_file_for_file(tmp_path):
    names = [name.format(3**power) for name in NAMES for power in range(8)]
    write_tree(tmp_path, ["/".join(parts) for parts in product(HELD_OUT, CLASSES, names)])
    index = build_index(tmp_path)
    for seed, target in product((0, 1), ("cartoon", None)):
        split = split_index(index, DataConfig(target=target), seed)
        for domain, digests in HELD_OUT.items():
            files = [Path(file).relative_to(tmp_path).as_posix() for file, _ in ImageFolder(tmp_path / domain).samples]
            rest = {index.files[row] for row in (split.target if domain == target else split.train)[domain]}
            held = [place for place, file in enumerate(files) if file not in rest]
            assert hashlib.sha256(str(held).encode()).hexdigest()[:12] == digests[seed] and len(rest) == 224
            assert domain == target or {index.files[row] for row in split.validation[domain]} == set(files) - rest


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
