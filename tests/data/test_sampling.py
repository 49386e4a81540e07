"""Steps that do not take images of every source."""

from collections import Counter

import numpy as np
import pytest

from fastdg.common.errors import UserError
from fastdg.config import load_config
from fastdg.config.sizing import steps_for
from fastdg.data.index.building import build_index
from fastdg.data.loading.sampling import Sampler, chances
from fastdg.data.split import split_index
from tests.support.wilds import write_wilds


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    """Four sources, of 17, 1, 2 and 10 images."""
    data = load_config("iwildcam").data
    index = build_index(write_wilds(tmp_path_factory.mktemp("wilds"), "iwildcam"), data)
    return index, split_index(index, data, 0)


def sampler(cameras, settings):
    return Sampler(load_config("iwildcam", settings.split()), *cameras)


@pytest.mark.parametrize("batch", [4, 75])
def test_each_epoch_has_every_image_once(cameras, batch):
    drawn = sampler(cameras, f"data.batch_per_domain={batch}")
    steps = [drawn.request(step).rows for step in range(1, 1 + 300 // batch)]
    epochs = np.concatenate(steps).reshape(10, 30)
    assert (np.sort(epochs) == np.sort(np.concatenate(list(cameras[1].train.values())))).all()
    assert len({tuple(epoch) for epoch in epochs}) == 10
    resumed, reseeded = (sampler(cameras, f"data.batch_per_domain={batch} seed={seed}") for seed in (0, 1))
    assert np.array_equal(resumed.request(len(steps)).rows, steps[-1])
    assert not np.array_equal(reseeded.request(len(steps)).rows, steps[-1])


def test_without_replacement_each_source_has_its_own_epochs(cameras):
    drawn = sampler(cameras, "method=dann data.batch_per_domain=5 data.replacement=false")
    by_source = np.concatenate([drawn.request(step).rows.reshape(4, 5) for step in range(1, 35)], axis=1)
    for taken, rows in zip(by_source, cameras[1].train.values(), strict=True):
        assert (np.sort(taken.reshape(-1, len(rows))) == np.sort(rows)).all()
    assert len({tuple(epoch) for epoch in by_source[0].reshape(10, 17)}) == 10


def test_balancing_goes_by_the_classes_of_all_sources(cameras):
    index, split = cameras
    rows = sampler(cameras, "data.balance=classes data.batch_per_domain=12000 data.image_size=8").request(1).rows
    assert np.bincount(split.label[rows]) == pytest.approx([1000] * 12, rel=0.12)
    train = np.concatenate(list(split.train.values()))
    assert np.bincount(split.label[train], chances(index, train, True, by_domain=False)) == pytest.approx([1 / 12] * 12)


def test_drawn_domains_are_distinct_and_equally_likely(cameras):
    index, split = cameras
    drawn, pairs = sampler(cameras, "method=coral"), Counter()
    trained = set(np.concatenate(list(split.train.values())))
    for step in range(1, 601):
        rows = drawn.request(step).rows
        first, second = map(set, index.domain[rows].reshape(2, 8))
        assert len(first) == len(second) == 1 and first != second and set(rows) <= trained
        pairs[frozenset(first | second)] += 1
        if step < 20:
            assert set(index.domain[drawn.substitutes(step, 11).rows]) == second
    assert list(pairs.values()) == pytest.approx([100] * 6, rel=0.3)


def test_steps_are_sized_by_the_images_in_a_step():
    keys = ["data.sampling=images", "data.domains_per_step=2", "data.sampling=domains"]
    configs = (load_config("custom", [key, "data.batch_per_domain=40"]) for key in keys)
    assert [steps_for(config, [1000] * 4) for config in configs] == [4000, 2000, 1000]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("method=coral data.sampling=images", "coral needs a step's images by domain.*Set data.sampling=domains"),
        ("method=irm data.sampling=images", "irm needs a step's images by domain"),
        ("method=groupdro data.domains_per_step=2", "groupdro needs every source.*data.domains_per_step=null"),
        ("method=dann data.sampling=images", "dann needs every source"),
        ("method=dcaug_domain data.domains_per_step=2", "dcaug.reward=domain needs every source"),
        ("data.sampling=images data.domains_per_step=2", "draws no domains"),
    ],
)
def test_a_method_that_needs_more_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("pacs", settings.split())
