"""All that `fastdg evaluate` says of one set of images. docs/formats.md describes each field."""

import math
from typing import Any

import numpy as np
from scipy.special import expit

from fastdg.data.label_sets import joined
from fastdg.evaluation import Evaluator, intervals
from fastdg.evaluation.calibration import Calibration
from fastdg.evaluation.metrics import (
    Answers,
    Floats,
    Reliability,
    average_precisions,
    coverage_curve,
    reliability,
)
from fastdg.evaluation.rejection import cut_for, labels_lacking

CONFIDENCE, CALIBRATED, NOVELTY = range(EXTRAS := 3)  # the columns of `Answers.extras`
MOST_IN_A_MATRIX = 2000  # classes
MOST_CONFUSIONS, MOST_MISTAKES, CURVE_POINTS = 20, 24, 100
WANTED_PRECISIONS = (0.9, 0.95, 0.99)
UNUSUAL = 0.95  # a novelty


def figures_of(answers: Answers, evaluator: Evaluator, calibration: Calibration | None) -> dict[str, Any]:
    summary, counts, classes = evaluator.summary(answers), answers.counts(), evaluator.classes
    temperatures = {"ece": None} | ({"calibrated_ece": calibration.temperature} if calibration else {})

    def uncertain(some: Answers) -> dict[str, float]:
        errors = {name: _reliability(some, temperature).error for name, temperature in temperatures.items()}
        return evaluator.figures(some) | errors

    sizes = np.bincount(answers.domain)
    bounds = {
        "accuracy": intervals.of_mean_share(np.bincount(answers.domain[answers.right], minlength=len(sizes)), sizes),
        **intervals.by_jackknife(uncertain, answers),
    }
    if not answers.multilabel:
        bounds["balanced_accuracy"] = intervals.of_mean_share(counts.right, counts.images)
    found = {"accuracy": summary.accuracy, "by_domain": summary.by_domain, "by_class": summary.by_class}
    found |= summary.breakdown
    found |= {"images": len(answers), "balanced_accuracy": None, "calibrated_ece": None, **uncertain(answers)}
    found |= {
        "intervals": {name: own.tolist() for name, own in bounds.items()},
        "counts": dict(zip(classes, counts.images.tolist(), strict=True)),
        "per_class": _per_class(answers, classes),
        "confusion": None,
        "reliability": {name: _bins(_reliability(answers, temperature)) for name, temperature in temperatures.items()},
        "unusual": float((answers.extras[:, NOVELTY] > UNUSUAL).mean()) if calibration else None,
        "mistakes": _mistakes(answers, evaluator, calibration.temperature if calibration else 1.0),
    }
    return found if answers.multilabel else found | _of_one_label(answers, classes, calibration)


def _of_one_label(answers: Answers, classes: list[str], calibration: Calibration | None) -> dict[str, Any]:
    confidence, right, count = answers.extras[:, CALIBRATED], answers.right, len(classes)
    cells = answers.truth.astype(np.int64) * count + answers.predicted
    wrong_cells, times = np.unique(cells[~right], return_counts=True)
    found: dict[str, Any] = {
        "confusions": [
            {
                "class": classes[wrong_cells[n] // count],
                "predicted": classes[wrong_cells[n] % count],
                "images": int(times[n]),
            }
            for n in np.argsort(-times, kind="stable")[:MOST_CONFUSIONS]
        ],
        "coverage": [
            {"threshold": lowest, "coverage": kept / len(answers), "precision": correct / kept}
            for lowest, kept, correct in coverage_curve(confidence, right, CURVE_POINTS)
        ],
        "rejection": [],
        "unsupported": [],
    }
    if count <= MOST_IN_A_MATRIX:
        found["confusion"] = np.bincount(cells, minlength=count * count).reshape(count, count).tolist()
    if not calibration:
        return found
    for wanted in WANTED_PRECISIONS:
        if cut := cut_for(calibration.curve, wanted):
            is_kept = confidence >= cut.threshold
            precision = float(right[is_kept].mean()) if is_kept.any() else None
            outcome = {"threshold": cut.threshold, "coverage": float(is_kept.mean()), "precision": precision}
            found["rejection"].append({"wanted_precision": wanted} | outcome)
        else:
            more = labels_lacking(calibration.curve, wanted)
            found["unsupported"].append({"wanted_precision": wanted, "labels_lacking": more})
    return found


def _per_class(answers: Answers, classes: list[str]) -> dict[str, dict[str, Any]]:
    counts = answers.counts()
    columns: dict[str, Any] = {"predicted": counts.predicted}
    columns |= {"precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
    if answers.multilabel:
        columns["average_precision"] = average_precisions(answers)
    bounds = {
        "precision": intervals.of_share(counts.precision, counts.predicted),
        "recall": intervals.of_share(counts.recall, counts.images),
        "f1": intervals.of_f1(counts),
    }
    per_class = {}
    for number, name in enumerate(classes):
        own: dict[str, Any] = {figure: _number(values[number].item()) for figure, values in columns.items()}
        defined = {figure: values[number].tolist() for figure, values in bounds.items() if own[figure] is not None}
        per_class[name] = own | {"intervals": defined}
    return per_class


def _reliability(answers: Answers, temperature: float | None) -> Reliability:
    """With several labels, every class of every image is an answer, and a bin's accuracy is how often it is present."""
    if answers.logits is None:
        return reliability(answers.extras[:, CONFIDENCE if temperature is None else CALIBRATED], answers.right)
    return reliability(expit(answers.logits / (temperature or 1)).ravel(), answers.truth.ravel())


def _bins(found: Reliability) -> list[dict[str, float]]:
    rows = zip(*(column.tolist() for column in found), strict=True)
    return [dict(zip(found._fields, row, strict=True)) for row in rows if row[0]]


def _mistakes(answers: Answers, evaluator: Evaluator, temperature: float) -> list[dict[str, Any]]:
    wrong, classes = answers[~answers.right], evaluator.classes
    confidence: Floats = wrong.extras[:, CALIBRATED]
    if wrong.logits is not None:  # how sure it is of its worst answer
        confidence = (np.abs(expit(wrong.logits / temperature) - wrong.truth) * (wrong.truth != wrong.predicted)).max(
            axis=1
        )

    def named(label: Any) -> str:
        return joined(classes[number] for number in np.flatnonzero(label)) if wrong.multilabel else classes[int(label)]

    return [
        {
            "path": evaluator.index.path(wrong.rows[n]),
            "domain": wrong.domains[wrong.domain[n]],
            "class": named(wrong.truth[n]),
            "predicted": named(wrong.predicted[n]),
            "confidence": float(confidence[n]),
        }
        for n in np.argsort(-confidence, kind="stable")[:MOST_MISTAKES]
    ]


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
