"""The test for drift, on seeded simulations in which the truth is known."""

import numpy as np
import pytest

from fastdg.evaluation import reference
from fastdg.evaluation.drift import find_drift
from fastdg.evaluation.reference import Reference

WIDTH, CLASSES = 32, 4
MEANS = np.random.default_rng(0).normal(size=(CLASSES + 3, WIDTH))  # of each class, and then of each camera


def drawn(rng, count, classes=range(CLASSES), cameras=(0, 1)):
    labels, domains = rng.choice(classes, count), rng.choice(cameras, count)
    features = MEANS[labels] + MEANS[CLASSES + domains] + rng.normal(size=(count, WIDTH))
    return Reference(features.astype(np.float32), labels, domains, np.arange(count), np.zeros(CLASSES))


def outcome(seed, count=200, **new):
    rng = np.random.default_rng(seed)
    known, other = drawn(rng, 80), drawn(rng, count, **new)
    return find_drift(known, other.features, np.concatenate([known.labels, other.labels]))


@pytest.mark.parametrize("mix", [{}, {"classes": [2]}, {"cameras": [1]}, {"cameras": [0, 0, 0, 1], "count": 2000}])
def test_another_mix_of_what_is_known_is_no_drift(mix):
    found = [outcome(seed, **mix) for seed in range(15)]
    assert all(each.is_testable and not each.is_found for each in found)
    assert np.mean([each.separation for each in found]) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("mix", [{}, {"classes": [2]}, {"count": 30}])
def test_a_new_camera_is(mix):
    found = [outcome(seed, cameras=[2], **mix) for seed in range(5)]
    assert all(each.is_found and each.separation > 0.95 for each in found)


@pytest.mark.parametrize("count", [1, 3])
def test_a_few_images_give_no_verdict(count):
    assert not outcome(0, count, cameras=[2]).is_testable


def test_a_stored_reference_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(reference, "MOST_IMAGES", 20)
    whole = drawn(np.random.default_rng(0), 500, classes=[0] * 100 + [1])
    kept = Reference.of_json(whole.as_json())
    rows = [np.abs(whole.features - each).max(axis=1).argmin() for each in kept.features]
    assert len(set(rows)) == 20 and kept.labels.sum() == whole.labels.sum() > 0
    assert np.allclose(kept.features, whole.features[rows], rtol=1e-3) and (kept.domains == whole.domains[rows]).all()
