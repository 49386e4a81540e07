"""A picture's signature: its 93 lowest spatial frequencies and its mean colour, which survive saving again.

Models store signatures, so their definition is a format.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Signatures = NDArray[np.int8]  # [N, LENGTH]. A row of zeros matches nothing
Vectors = NDArray[np.floating[Any]]  # the same, with frequencies of length 1

SIDE, LENGTH, FREQUENCIES = 32, 96, 93
GREY = np.array([0.299, 0.587, 0.114], np.float32)
COMPARED = 72  # the other frequencies only say how these change when the picture is moved
COLOUR_COSTS = 0.8 / 127  # the distance that one step of a mean colour adds
FLAT = 1e-3  # of a picture's brightness. With less contrast, its signature would be noise
STIFFNESS = np.diag([1, 1, 0.5, 0.5, 0.01]).astype(np.float32)  # what each of the five changes costs

_FREQUENCY = np.hypot(*np.mgrid[:SIDE, :SIDE]).ravel()
_KEPT = _FREQUENCY.round(6).argsort(kind="stable")[1 : FREQUENCIES + 1]
_WEIGHTS = np.sqrt(_FREQUENCY[_KEPT])  # or the few lowest would decide everything
_PLACES = (np.arange(SIDE) + 0.5) / SIDE
_RATES = np.pi * np.arange(SIDE)[:, None]
_NORMS = np.sqrt(np.where(_RATES > 0, 2, 1) / SIDE)
_COSINES = _NORMS * np.cos(_RATES * _PLACES)


def signatures_for(pictures: NDArray[Any]) -> Signatures:
    """Of pictures [N, SIDE, SIDE, 3] in which 255 is white."""
    values = pictures.astype(np.float32).reshape(len(pictures), SIDE**2, 3)
    spectra = (_COSINES @ (values @ GREY).reshape(-1, SIDE, SIDE) @ _COSINES.T).reshape(len(pictures), SIDE**2)
    kept = spectra[:, _KEPT] * _WEIGHTS
    largest = np.abs(kept).max(axis=1, keepdims=True)
    colours = (np.full(SIDE**2, 1 / SIDE**2, np.float32) @ values).clip(0, 254) / 2
    found = np.concatenate([kept * (127 / largest.clip(min=1e-9)), colours], axis=1)
    rounded: Signatures = (found * (largest > FLAT * np.abs(spectra[:, :1]))).round().astype(np.int8)
    return rounded


def as_vectors(signatures: Signatures) -> Vectors:
    vectors = signatures.astype(np.float32)
    frequencies = vectors[:, :FREQUENCIES]
    frequencies /= np.sqrt(np.einsum("ij,ij->i", frequencies, frequencies))[:, None].clip(min=1)
    return vectors


def likeness(first: Vectors, second: Vectors) -> Vectors:
    """The cosine of each with each. It is quick, and takes no shift into account."""
    cosines: Vectors = first[:, :FREQUENCIES] @ second[:, :FREQUENCIES].T
    return cosines


def distances(first: Vectors, second: Vectors) -> Vectors:
    """For each pair, what is left of its difference after the best small shift and zoom.

    This is the tangent distance of Simard, LeCun and Denker (1993). Unrelated photos are about 1 apart.
    """
    difference = (first - second)[:, :COMPARED, None]
    changes = ((first + second)[:, :FREQUENCIES] / 2 @ _changes()).reshape(len(first), len(STIFFNESS), COMPARED)
    pull = changes @ difference
    amounts = np.linalg.solve(changes @ changes.transpose(0, 2, 1) + STIFFNESS, pull)
    left = np.square(difference).sum(axis=(1, 2)) - (amounts * pull).sum(axis=(1, 2))
    whole = (np.square(first[:, :COMPARED]) + np.square(second[:, :COMPARED])).sum(axis=1) / 2
    colour = np.square(COLOUR_COSTS * (first - second)[:, FREQUENCIES:]).sum(axis=1)
    found: Vectors = np.sqrt(left.clip(min=0) / whole.clip(min=1e-6) + colour)
    return found


@cache
def _changes() -> Vectors:
    """Takes a vector to its derivatives by a shift and a zoom along each axis, and by its own length."""
    slopes = -_NORMS * _RATES * np.sin(_RATES * _PLACES)
    shift, zoom, same = _COSINES @ slopes.T, (_COSINES * (_PLACES - 0.5)) @ slopes.T, np.eye(SIDE)
    down, across = np.divmod(_KEPT, SIDE)
    matrices = [
        vertical[np.ix_(down, down)] * horizontal[np.ix_(across, across)] * _WEIGHTS[:, None] / _WEIGHTS
        for vertical, horizontal in ((shift, same), (same, shift), (zoom, same), (same, zoom), (same, same))
    ]
    return np.concatenate([matrix[:COMPARED].T for matrix in matrices], axis=1).astype(np.float32)
