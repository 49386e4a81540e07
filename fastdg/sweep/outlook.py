"""What the figures of some left-out domains say of one more."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance

FEWEST_DOMAINS = 3  # two show one difference, and the spread cannot be told from that
LEVEL = 0.95

ByDomain = Mapping[str, float]


def prediction_interval(figures: ByDomain, images: Mapping[str, int]) -> list[float] | None:
    """Student's interval for one more draw, on the figures' log-odds. Its ends are rounded outwards.

    Figures that agree more closely than their numbers of images allow do so by luck, so that is the least spread.
    """
    from scipy.special import expit, stdtrit

    if (count := len(figures)) < FEWEST_DOMAINS:
        return None
    # With half an image more of each outcome, 0% and 100% have log-odds too.
    outcomes = [(own * images[name] + 0.5, (1 - own) * images[name] + 0.5) for name, own in figures.items()]
    odds = [math.log(right / wrong) for right, wrong in outcomes]
    spread = max(variance(odds), fmean(1 / right + 1 / wrong for right, wrong in outcomes))
    half = stdtrit(count - 1, (1 + LEVEL) / 2) * math.sqrt(spread * (1 + 1 / count))
    return [math.floor(1000 * expit(fmean(odds) - half)) / 1000, math.ceil(1000 * expit(fmean(odds) + half)) / 1000]


def without_hindsight(recipes: Sequence[ByDomain]) -> dict[str, float]:
    """Each domain's figure with the recipe that is best on the other domains, so that no figure has chosen itself."""
    return {
        left_out: max(recipes, key=lambda own: sum(own[name] for name in own if name != left_out))[left_out]
        for left_out in recipes[0]
    }
