from collections import Counter
from functools import reduce

import numpy as np
import pytest
import torch
from torchvision.transforms import AutoAugment

from bench.pillow_ops import PILLOW
from fastdg.augment import wider
from fastdg.augment.policies import draw_policy, draw_weak
from fastdg.augment.stages import run_grouped
from fastdg.config.schema import AugmentConfig
from tests.support.images import as_batch, mean_errors, picture

COUNT = 20_000

# The least and greatest magnitude at 224 px in the default, wide and wider spaces.
TABLE = {
    **dict.fromkeys(("ShearX", "ShearY"), ((-0.3, 0.3), (-0.99, 0.99), (-1, 1))),
    **dict.fromkeys(("TranslateX", "TranslateY"), ((-100.8, 100.8), (-32, 32), (-224, 224))),
    "Rotate": ((-30, 30), (-135, 135), (-135, 135)),
    **dict.fromkeys(("Color", "Contrast", "Sharpness"), ((-0.9, 0.9), (-0.99, 0.99), (-10, 10))),
    "Brightness": ((-0.9, 0.9), (-0.99, 0.99), (-1, 10)),
    "Posterize": ((4, 8), (2, 8), (0, 8)),
    "Solarize": ((0, 255),) * 3,
    **dict.fromkeys(("AutoContrast", "Equalize", "Gray"), ((0, 0),) * 3),
}


def draw(**settings):
    return draw_policy(AugmentConfig(**settings), 224, COUNT, np.random.default_rng(0))


def magnitudes_of(stage, op):
    return stage.magnitudes[np.array(stage.ops) == op]


@pytest.mark.parametrize(("column", "space"), list(enumerate(["default", "wide", "wider"])))
def test_trivialaugment_is_uniform_over_the_published_ranges(column, space):
    (stage,) = draw(policy="trivial", space=space)
    counts = Counter(stage.ops)
    assert set(counts) == set(TABLE) | (set() if space == "wider" else {"Identity"})
    assert max(counts.values()) < 1.2 * min(counts.values())
    for op, ranges in TABLE.items():
        (low, high), drawn = ranges[column], magnitudes_of(stage, op)
        slack = 0.01 * (high - low) if space == "wider" else 1e-9
        assert (drawn.min(), drawn.max()) == pytest.approx((low, high), abs=slack)
        assert drawn.mean() == pytest.approx((low + high) / 2, abs=0.04 * (high - low))
    steps = len(set(np.abs(magnitudes_of(stage, "Rotate"))))
    assert steps == (counts["Rotate"] if space == "wider" else 31)


def test_randaugment_is_at_step_nine():
    stages = draw(policy="randaugment", space="default", num_ops=2)
    assert len(stages) == 2 and stages[0].ops != stages[1].ops
    for op, expected in {"Rotate": [-9, 9], "Color": [-0.27, 0.27], "Posterize": [7], "Solarize": [178.5]}.items():
        assert sorted(set(magnitudes_of(stages[1], op))) == pytest.approx(expected)


def test_autoaugment_follows_the_imagenet_policy():
    first, second = draw(policy="autoaugment", space="default")
    expected = Counter()
    for (op1, p1, _), (op2, p2, _) in AutoAugment().policies:
        for a, pa in ((op1, p1), ("Identity", 1 - p1)):
            for b, pb in ((op2, p2), ("Identity", 1 - p2)):
                expected[a, b] += pa * pb / 25
    drawn = Counter(zip(first.ops, second.ops, strict=True))
    assert all(abs(drawn[pair] / COUNT - expected[pair]) < 0.008 for pair in {*expected, *drawn})
    # Its first sub-policy is Posterize at level 8, then Rotate at level 9.
    rows = (np.array(first.ops) == "Posterize") & (np.array(second.ops) == "Rotate")
    assert set(first.magnitudes[rows]) == {4} and set(second.magnitudes[rows]) == {-30, 30}


def test_weak_view_draws():
    flip, *jitter, gray = draw_weak(AugmentConfig(), COUNT, np.random.default_rng(0))
    assert flip.ops.count("Flip") / COUNT == pytest.approx(0.5, abs=0.01)
    assert gray.ops.count("Gray") / COUNT == pytest.approx(0.1, abs=0.01)
    orders = Counter(zip(*(stage.ops for stage in jitter), strict=True))
    assert len(orders) == 24 and {frozenset(o) for o in orders} == {
        frozenset({"Brightness", "Contrast", "Color", "Hue"})
    }
    assert max(orders.values()) < 1.25 * min(orders.values())
    assert all((s.magnitudes.min(), s.magnitudes.max()) == pytest.approx((-0.3, 0.3), abs=1e-3) for s in jitter)
    assert draw_weak(AugmentConfig(flip=0, jitter=0, gray=0), 4, np.random.default_rng(0)) == []


def test_weak_view_matches_pillow(device):
    images = [picture(seed) for seed in range(40)]
    stages = draw_weak(AugmentConfig(), len(images), np.random.default_rng(0))
    ours = reduce(run_grouped, stages, as_batch(images).to(device))
    for stage in stages:
        images = [PILLOW[op](*pair) for op, *pair in zip(stage.ops, images, stage.magnitudes.tolist(), strict=True)]
    assert mean_errors(ours, as_batch(images)).mean() < 2


def test_the_wider_view_of_a_plain_loop_follows_torchs_generator():
    images = torch.randint(256, (1, 3, 8, 12), dtype=torch.uint8).repeat(40, 1, 1, 1)
    first, again = (wider(images, torch.Generator().manual_seed(3)) for _ in range(2))
    assert torch.equal(first, again) and len(first.unique(dim=0)) > 20 and first.shape == images.shape
    assert not torch.equal(wider(images), wider(images))
