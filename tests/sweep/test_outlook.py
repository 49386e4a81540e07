import numpy as np
import pytest
from scipy.special import expit

from fastdg.sweep.outlook import prediction_interval, without_hindsight


def interval(figures, images=200):
    return prediction_interval(dict(enumerate(figures)), dict.fromkeys(range(len(figures)), images))


def test_two_domains_give_no_range():
    assert interval([0.886, 0.907]) is None


def test_an_interval_by_hand():
    """Log-odds of 0, 1 and 2: 1 ± 4.303 · √(4/3)."""
    assert interval(expit([0, 1, 2]), 10**6) == pytest.approx(expit([1 - 4.968, 1 + 4.968]), abs=1e-3)


@pytest.mark.parametrize("figure", [0, 0.5, 1])
@pytest.mark.parametrize("images", [1, 100, 10**6])
def test_equal_figures_still_leave_room(figure, images):
    low, high = interval([figure] * 4, images)
    assert low <= figure <= high and low < high


@pytest.mark.parametrize(("domains", "spread"), [(3, 0.05), (3, 1), (8, 1)])
def test_one_more_domain_falls_inside_as_often_as_is_said(domains, spread):
    rng = np.random.default_rng(0)
    draws = rng.binomial(200, expit(rng.normal(1.5, spread, (1000, domains + 1)))) / 200
    low, high = np.transpose([interval(own[1:].tolist()) for own in draws])
    inside = np.mean((low <= draws[:, 0]) & (draws[:, 0] <= high))
    assert inside >= 0.93 and (inside <= 0.98 or spread < 1)


def test_no_figure_chooses_itself():
    lucky, steady = {"a": 0.9, "b": 0.5, "c": 0.5}, {"a": 0.6, "b": 0.6, "c": 0.6}
    assert without_hindsight([lucky, steady]) == {"a": 0.6, "b": 0.5, "c": 0.5}
