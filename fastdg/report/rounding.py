"""Uncertainty in print, to one decimal. Rounding never makes it vanish."""

import math


def ends(low: float, high: float) -> tuple[float, float]:
    """An interval that would be printed as one number is rounded outwards."""
    if round(low, 1) != round(high, 1):
        return low, high
    return math.floor(10 * low) / 10, math.ceil(10 * high) / 10
