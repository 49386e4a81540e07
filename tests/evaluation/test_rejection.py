"""A wanted precision, on simulated models whose true precision at every threshold is known."""

import numpy as np
import pytest
from scipy.stats import binomtest

from fastdg.evaluation.calibration import POINTS
from fastdg.evaluation.metrics import coverage_curve
from fastdg.evaluation.rejection import Cut, cut_for, highest_precision, labels_lacking

GRID = np.linspace(0, 1, 20_001)
# The chance of being right, for confidences that are uniform from 0 to 1.
MODELS = {
    "good": lambda confidence, wanted: 1 - 0.5 * (1 - confidence) ** 4,
    "just short everywhere": lambda confidence, wanted: np.full_like(confidence, wanted - 0.002),
    "slowly falling": lambda confidence, wanted: wanted + (1 - wanted) * (2 * confidence - 1.2),
    "wrong when surest": lambda confidence, wanted: np.where(confidence > 0.99, 0.7, 1 - 0.5 * (1 - confidence) ** 6),
}


def curve_of(rng, model, wanted, images):
    confidence = rng.random(images)
    right = rng.random(images) < MODELS[model](confidence, wanted)
    return [Cut(*point) for point in coverage_curve(confidence, right, POINTS)]


def simulated(model, wanted, images, trials=500):
    """How often a threshold is given, and how often the precision above it is truly less than was wanted."""
    rng, chance = np.random.default_rng(0), MODELS[model](GRID, wanted)
    cuts = [cut_for(curve_of(rng, model, wanted, images), wanted) for _ in range(trials)]
    broken = [chance[cut.threshold <= GRID].mean() < wanted for cut in cuts if cut]
    return len(broken) / trials, sum(broken) / trials


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("wanted", "images"), [(0.9, 60), (0.9, 1000), (0.95, 300), (0.99, 5000)])
def test_the_promise_is_broken_at_most_once_in_twenty(model, wanted, images):
    given, broken = simulated(model, wanted, images)
    assert broken <= 0.05
    assert given > 0.9 or model != "good" or images < 1000


def perfect(images):
    return [Cut(1 - kept / images, kept, kept) for kept in range(1, images + 1)]


def test_a_few_right_answers_show_nothing_and_the_labels_that_are_asked_for_do():
    assert binomtest(368, 368).proportion_ci().low > 0.99 > binomtest(367, 367).proportion_ci().low
    assert cut_for(perfect(367), 0.99) is None and cut_for(perfect(368), 0.99).kept == 368
    assert 368 <= 40 + labels_lacking(perfect(40), 0.99) < 390
    assert highest_precision(perfect(40)) == 0.91 == np.floor(100 * binomtest(40, 40).proportion_ci().low) / 100
    assert labels_lacking(perfect(40), 1) is None and labels_lacking([Cut(0.5, 100, 80)], 0.9) is None
    assert highest_precision([Cut(0.5, 10, 0)]) == 0


def test_one_confident_mistake_does_not_end_the_search():
    assert cut_for([cut._replace(right=cut.right - 1) for cut in perfect(200)], 0.9).kept == 200
