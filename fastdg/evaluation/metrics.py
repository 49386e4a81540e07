"""What a model said of some images, and the figures that follow. They are defined as in scikit-learn."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdg.data.index import Ints

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

BINS = 15  # of equal width, as in Guo et al. (ICML 2017)


class Counts(NamedTuple):
    """For each class. A share of no images is NaN."""

    images: Ints
    predicted: Ints
    right: Ints

    @property
    def precision(self) -> Floats:
        return share(self.right, self.predicted)

    @property
    def recall(self) -> Floats:
        return share(self.right, self.images)

    @property
    def f1(self) -> Floats:
        return share(2 * self.right, self.images + self.predicted)


@dataclass(frozen=True)
class Answers:
    """The arrays have a row for each image that could be read."""

    domains: list[str]
    classes: int
    rows: Ints  # of the index
    domain: Ints  # among `domains`
    truth: NDArray[Any]  # this and the next are a class [N], or with several labels a flag for each class [N, C]
    predicted: NDArray[Any]
    loss: Floats
    logits: Floats | None  # only with several labels
    extras: Floats

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, images: Flags | slice) -> "Answers":
        arrays: dict[str, Any] = {name: own[images] for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        return replace(self, **arrays)

    @property
    def multilabel(self) -> bool:
        return self.logits is not None

    @property
    def right(self) -> Flags:
        """With several labels, every one of them must be right."""
        same: Flags = self.truth == self.predicted
        return np.asarray(same.all(axis=1)) if self.multilabel else same

    def by_domain(self) -> dict[str, "Answers"]:
        starts = np.searchsorted(self.domain, np.arange(len(self.domains) + 1))
        return {name: self[starts[number] : starts[number + 1]] for number, name in enumerate(self.domains)}

    def counts(self) -> Counts:
        if self.multilabel:
            return Counts(*(flags.sum(axis=0) for flags in (self.truth, self.predicted, self.truth & self.predicted)))
        columns = self.truth, self.predicted, self.truth[self.right]
        return Counts(*(np.bincount(classes, minlength=self.classes) for classes in columns))


class Reliability(NamedTuple):
    """For each bin of confidence."""

    answers: Ints
    confidence: Floats
    accuracy: Floats

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.nansum(self.answers * np.abs(self.accuracy - self.confidence)) / self.answers.sum())


def pooled_figures(answers: Answers) -> dict[str, float]:
    """A class that has no image is left out, except that macro F1 counts one that is wrongly predicted."""
    counts = answers.counts()
    if answers.multilabel:
        return {"mean_average_precision": mean(average_precisions(answers)), "macro_f1": mean(counts.f1)}
    return {"balanced_accuracy": mean(counts.recall), "macro_f1": mean(counts.f1)}


def average_precisions(answers: Answers) -> Floats:
    from sklearn.metrics import average_precision_score

    assert answers.logits is not None
    columns = zip(answers.truth.T, answers.logits.T, strict=True)
    return np.array([average_precision_score(has, np.nan_to_num(own)) if has.any() else np.nan for has, own in columns])


def reliability(confidence: Floats, right: Flags) -> Reliability:
    bins = (np.ceil(confidence * BINS).astype(int) - 1).clip(0, BINS - 1)
    answers, *sums = (np.bincount(bins, weights, BINS) for weights in (None, confidence, right))
    return Reliability(answers, *(share(total, answers) for total in sums))


def coverage_curve(confidence: Floats, right: Flags, points: int) -> list[tuple[float, int, int]]:
    """From the most confident answer down: a confidence, how many answers reach it, and how many of those are right."""
    order = np.argsort(-confidence, kind="stable")
    ends = np.flatnonzero(np.diff(confidence[order], append=-1))  # no threshold can part equal confidences
    ends = ends[np.unique(np.linspace(0, len(ends) - 1, points).round().astype(int))]
    return list(
        zip(confidence[order][ends].tolist(), (ends + 1).tolist(), right[order].cumsum()[ends].tolist(), strict=True)
    )


def share(part: NDArray[Any], whole: NDArray[Any]) -> Floats:
    shares: Floats = np.divide(part, whole, out=np.full(np.shape(whole), np.nan), where=whole > 0)
    return shares


def mean(values: Floats) -> float:
    """Of those that are defined, or 0 if none is."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else 0.0
