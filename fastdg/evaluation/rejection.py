"""The threshold for a wanted precision, chosen so that the precision holds with 95% confidence.

Of many thresholds, some reach a precision by luck. So they are tested in a fixed order, from the highest down, as in
Learn then Test (Angelopoulos et al., 2021). A test that passes hands its risk on to the next, and one that fails uses
it up. So that one confident mistake does not end the search, the risk is dealt out in parts, as in Wiens's fallback
procedure: half at the fewest images that could pass, a quarter at twice as many, and so on.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import bdtrc

RISK = 0.05
MOST_IMAGES = 10_000  # that a model is calibrated on


class Cut(NamedTuple):
    """What a threshold on the calibrated confidence did to the images that it was fitted on."""

    threshold: float
    kept: int
    right: int


def fewest_kept(precision: float) -> float:
    """How many images a threshold has to keep, if they are all right."""
    return math.inf if precision == 1 else math.ceil(math.log(RISK / 2, precision)) if precision else 1


def cut_for(curve: Sequence[Cut], precision: float) -> Cut | None:
    """The one that keeps the most images, of those that are shown to reach the precision."""
    found, risk = None, 0.0
    due, part = fewest_kept(precision), RISK / 2
    for cut in curve:
        while cut.kept >= due:
            risk, due, part = risk + part, 2 * due, part / 2
        if risk and (not precision or bdtrc(cut.right - 1, cut.kept, precision) <= risk):
            found = cut
        else:
            risk = 0.0
    return found


def labels_lacking(curve: Sequence[Cut], precision: float) -> int | None:
    """About how many more it takes, if they fare as these did. None if no number that a calibration takes would do."""
    have = images = curve[-1].kept
    while images < MOST_IMAGES:
        images = min(math.ceil(1.05 * images), MOST_IMAGES)
        grown = [Cut(least, kept * images // have, right * images // have) for least, kept, right in curve]
        if cut_for(grown, precision):
            return images - have
    return None


def highest_precision(curve: Sequence[Cut]) -> float:
    """That can be shown, in steps of 0.01."""
    return next(percent / 100 for percent in range(99, -1, -1) if cut_for(curve, percent / 100))
