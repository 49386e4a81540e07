"""95% intervals. They show the luck of which images were measured, and take those to be independent."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit

from fastdg.data.index import Ints
from fastdg.evaluation.metrics import Answers, Counts, Floats, share

TAIL = 0.025
GROUPS = 20  # of the jackknife


def of_share(value: ArrayLike, count: ArrayLike) -> Floats:
    """Clopper and Pearson's exact interval, `[…, 2]`. It is NaN where the share is."""
    hits, misses = np.multiply(value, count), np.multiply(np.subtract(1, value), count)
    low = np.where(hits == 0, 0, betaincinv(hits, misses + 1, TAIL))
    high = np.where(misses == 0, 1, betaincinv(hits + 1, misses, 1 - TAIL))
    return np.stack([low, high], axis=-1)


def of_mean_share(hits: Ints, counts: Ints) -> Floats:
    """For the plain mean of several shares, as if it were one share of an effective number of images.

    That number is smaller if the small groups are also the uncertain ones, as rare classes tend to be.
    """
    hits, counts = hits[counts > 0], counts[counts > 0]
    smoothed = (hits + 0.5) / (counts + 1)  # a share of 0 or 1 would claim to have no variance
    spread = smoothed.mean() * (1 - smoothed.mean())
    variance = max((smoothed * (1 - smoothed) / counts).sum(), (spread / counts).sum()) / len(counts) ** 2
    return of_share((hits / counts).mean(), spread / variance)


def of_f1(counts: Counts) -> Floats:
    """F1 is 2J / (1 + J), where J is the share that is right among the images that have the class or are given it."""
    either = counts.images + counts.predicted - counts.right
    bounds = of_share(share(counts.right, either), either)
    return 2 * bounds / (1 + bounds)


def by_jackknife(figures: Callable[[Answers], Mapping[str, float]], answers: Answers) -> dict[str, Floats]:
    """For any figures from 0 to 1: each is measured again with each of twenty random groups of images left out.

    Its variance then gives an effective number of images for the exact interval, as in Korn and Graubard (1998).
    That is never more than there are answers: groups that all agree, as when every answer is right, show no certainty.
    """
    whole, groups = figures(answers), min(GROUPS, len(answers))
    if groups < 2:
        return {name: np.array([0.0, 1.0]) for name in whole}
    group = np.random.default_rng(0).permutation(len(answers)) % groups
    parts = [figures(answers[group != number]) for number in range(groups)]
    widening = (stdtrit(groups - 1, TAIL) / stdtrit(np.inf, TAIL)) ** 2  # the variance is itself only an estimate
    intervals, most = {}, answers.truth.size
    for name, value in whole.items():
        variance = widening * (groups - 1) * np.var([part[name] for part in parts])
        is_known = variance > 1e-12 and 0 < value < 1
        intervals[name] = of_share(value, min(value * (1 - value) / variance, most) if is_known else len(answers))
    return intervals
