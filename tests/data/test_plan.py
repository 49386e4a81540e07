import numpy as np
import pytest
import torch
from torchvision.transforms import RandomResizedCrop

from fastdg.config.schema import Config, DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.loading.sampling import Sampler, random_boxes
from fastdg.data.split import split_index


def training_request(index, split, seed, step):
    return Sampler(Config(seed=seed, data=DataConfig(batch_per_domain=8)), index, split).request(step)


def test_batches_are_balanced_and_come_from_the_training_parts_alone(digits):
    index = build_index(digits)
    split = split_index(index, DataConfig(target="neon"), 0)
    rows = np.stack([training_request(index, split, 0, step).rows for step in range(1, 200)])
    assert (index.domain[rows] == np.repeat([0, 2, 3], 8)).all()
    assert set(rows.flat) == set(np.concatenate(list(split.train.values())))


def test_a_batch_is_a_function_of_seed_and_step(digits):
    index = build_index(digits)
    split = split_index(index, DataConfig(target=None), 0)
    first, again, *others = (training_request(index, split, *key) for key in [(1, 2), (1, 2), (2, 1), (1, 3)])
    assert np.array_equal(first.rows, again.rows) and np.array_equal(first.boxes, again.boxes)
    assert not any(np.array_equal(first.rows, o.rows) or np.array_equal(first.boxes, o.boxes) for o in others)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height"), [(227, 227), (320, 200), (30, 400), (1, 1)])
def test_crops_are_distributed_as_torchvisions(width, height):
    ours = random_boxes(np.tile([width, height], (3000, 1)), 0.7, np.random.default_rng(0))
    image = torch.empty(3, height, width)
    theirs = np.array([RandomResizedCrop.get_params(image, (0.7, 1), (3 / 4, 4 / 3)) for _ in ours])[:, [1, 0, 3, 2]]
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= [width, height]).all()
    for a, b in zip(ours.T, theirs.T, strict=True):  # Kolmogorov-Smirnov, at about the 0.1% level
        assert max(abs((a <= value).mean() - (b <= value).mean()) for value in np.union1d(a, b)) < 0.05
