"""WILDS's headline figures, which are defined as its own code defines them, and a set's accuracy in its parts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.data.index import Index
from fastdg.data.wilds import OTHER_REGION
from fastdg.evaluation.metrics import Answers, Flags, mean


def wilds_figures(answers: Answers, index: Index) -> dict[str, float]:
    """Unlike `macro_f1`, this F1 leaves out a class that is predicted and has no image."""
    counts = answers.counts()
    figures = {"present_macro_f1": mean(counts.f1[counts.images > 0])}
    if index.region is not None:
        by_region = _accuracy_by(index.region[answers.rows], answers.right)
        named = [accuracy for region, accuracy in by_region.items() if region != OTHER_REGION]
        figures["worst_region"] = min(named or by_region.values())
    return figures


def breakdown(answers: Answers, index: Index) -> dict[str, Any]:
    """For a set of WILDS's split, which is otherwise measured as a whole."""
    found = {"images": len(answers), "by_domain": _accuracy_by(domains_of(answers, index), answers.right)}
    if index.region is not None:
        found["by_region"] = _accuracy_by(index.region[answers.rows], answers.right)
    return found


def domains_of(answers: Answers, index: Index) -> NDArray[np.str_]:
    return np.array(index.domains)[index.domain[answers.rows]]


def _accuracy_by(names: NDArray[np.str_], right: Flags) -> dict[str, float]:
    distinct, which = np.unique(names, return_inverse=True)
    return dict(zip(distinct.tolist(), (np.bincount(which, right) / np.bincount(which)).tolist(), strict=True))
