"""Which of a new domain's images are worth a label."""

import logging
import math

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize

from fastdg.data.index import Ints
from fastdg.evaluation.reference import Features

log = logging.getLogger(__name__)

SHARED, NOISE = 0.3, 0.05  # the variance of what all the images have in common, and of a label


def choose_to_label(features: Features, teach: int, measure: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Those to measure are drawn first, and have no part in choosing the others. So they are a fair test."""
    if len(features) < teach + measure:
        log.info("there are only %d images, so fewer are listed to label", len(features))
        measure = math.floor(len(features) * measure / (teach + measure))
    drawn, rest = np.split(rng.permutation(len(features)), [measure])
    return rest[most_telling(features[rest], teach)], drawn


def most_telling(features: Features, count: int) -> Ints:
    """Each is the image whose label leaves a Gaussian process surest of them all (Seo et al., 2000).

    So the first few rows are the best few too, for a person who stops early.
    """
    is_open, chosen = np.zeros(len(features), bool), np.zeros(0, np.int64)
    is_open[np.unique(features, axis=0, return_index=True)[1]] = True
    covariance = rbf_kernel(normalize(features - features.mean(axis=0)), gamma=0.5) + SHARED
    for _ in range(min(count, is_open.sum())):
        variance = covariance.diagonal() + NOISE
        row = np.where(is_open, np.einsum("ij,ij->i", covariance, covariance) / variance, -1).argmax()
        covariance -= np.outer(covariance[row], covariance[row] / variance[row])
        is_open[row], chosen = False, np.append(chosen, row)
    return chosen
