"""Whether new images differ from known ones: a classifier two-sample test (Lopez-Paz and Oquab, ICLR 2017).

A linear classifier learns to tell the two sets apart, and scores the images that it was not fitted on. Only images
with the same predicted class and the same nearest known domain are compared, by van Elteren's rank test. So another
mix of the known classes or cameras is no drift. The nearest domain is only a guess, so the new images must also differ
from each of the likeliest domains by itself.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest, mannwhitneyu, norm
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import normalize

from fastdg.data.index import Ints, Mask
from fastdg.evaluation.reference import Features, Reference

LEVEL = 0.01
TOLERATED = 0.6  # a separation, since with enough images any two folders differ a little
FOLDS = 5
MOST_DOMAINS = 3  # that are each compared alone too
INFLATION = 2  # of the variance. Each fold's scores depend on the images of the others


class Drift(NamedTuple):
    separation: float  # how often a new image scores above a known one: 0.5 by chance, and 1 at most
    p_value: float
    is_testable: bool  # whether a separation of 1 would be significant

    @property
    def is_found(self) -> bool:
        return self.p_value < LEVEL


def find_drift(known: Reference, features: Features, predicted: Ints) -> Drift:
    """`predicted` has the model's class for each known image, and then for each of `features`."""
    count = len(known.features)
    units = normalize(np.concatenate([known.features, features]) - known.features.mean(axis=0))
    is_new, likeness = np.arange(len(units)) >= count, units @ units[:count].T
    np.fill_diagonal(likeness, -np.inf)
    cells = np.column_stack([predicted, nearest := known.domains[likeness.argmax(axis=1)]])
    found = [_compared(units, is_new, cells)]
    domains, votes = np.unique(nearest[is_new], return_counts=True)
    for domain in domains[np.argsort(-votes)[:MOST_DOMAINS]] if np.ptp(known.domains) else ():
        rows = np.append(np.flatnonzero(known.domains == domain), np.flatnonzero(is_new))
        found.append(_compared(units[rows], is_new[rows], predicted[rows, None]))
    return max(found, key=lambda each: (each.is_testable, each.p_value))


def by_outliers(beyond: int, images: int) -> Drift:
    """For images that too few known ones are like, as black frames are. Most must be stranger than every known one."""
    p_value = float(binomtest(beyond, images, 0.5, "greater").pvalue)
    return Drift(math.nan, p_value, p_value < LEVEL)


def _compared(units: Features, is_new: Mask, cells: Ints) -> Drift:
    cell = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    shared = [np.flatnonzero(cell == each) for each in np.intersect1d(cell[is_new], cell[~is_new])]
    if sum(map(len, shared)) < 2 * FOLDS:
        return Drift(math.nan, 1.0, False)

    # Without each cell's means, the classifier has only what differs inside the cells to go by.
    centred = np.concatenate([_centred(is_new[rows], units[rows]) for rows in shared])
    folds, scores = KFold(FOLDS, shuffle=True, random_state=0), np.zeros(len(units))
    scores[np.concatenate(shared)] = cross_val_predict(Ridge(), centred[:, 1:], centred[:, 0], cv=folds)

    wins = pairs = variance = 0.0
    for rows in shared:
        new, old, weight = scores[rows[is_new[rows]]], scores[rows[~is_new[rows]]], 1 / (len(rows) + 1)
        wins += weight * mannwhitneyu(new, old, method="asymptotic").statistic
        pairs += weight * len(new) * len(old)
        variance += weight * len(new) * len(old) / 12
    error = math.sqrt(INFLATION * variance) / pairs
    p_value, least = norm.sf([wins / pairs, 1], TOLERATED, error)
    return Drift(float(wins / pairs), float(p_value), bool(least < LEVEL))


def _centred(is_new: Mask, units: Features) -> Features:
    """The last column is each image's distance from the mean, since new images may also lie all around the known."""
    columns = np.column_stack([is_new, units, np.linalg.norm(units - units.mean(axis=0), axis=1)])
    return np.asarray(columns - columns.mean(axis=0))
