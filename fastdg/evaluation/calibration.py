"""What labelled images that a model was not trained on say about its confidence. It is kept in the model's file."""

import base64
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.common.errors import TrainingError
from fastdg.data.index import Ints
from fastdg.data.split import UNSEEN
from fastdg.evaluation import Evaluator
from fastdg.evaluation.features import Network
from fastdg.evaluation.metrics import coverage_curve
from fastdg.evaluation.novelty import fit_novelty
from fastdg.evaluation.reference import Reference
from fastdg.evaluation.rejection import MOST_IMAGES, Cut
from fastdg.models.classifier import Head
from fastdg.models.task import task_for

SOURCE_VALIDATION = "source validation"
IMAGES_OF = "the images of "  # and then their folder
MOST_LOGITS = 2**25
MOST_CLASSES = 2000  # whose mean logits are kept
COLDEST, HOTTEST = 0.05, 20.0
POINTS = 200  # of the curve that is kept
ROUNDING = 1e-5  # of a confidence, which moves with the size of its batch


@dataclass(frozen=True)
class Calibration:
    fitted_on: str
    images: int
    temperature: float
    curve: list[Cut]  # empty with several labels
    thresholds: list[float] | None  # with several labels, the logit from which each class is present
    novelty: dict[str, Any]
    mean_logits: str | None = None  # with one label, of each class's images: [C, C] as float16 in Base64
    reference: dict[str, str] | None = None  # as `Reference.as_json`

    @staticmethod
    def of_json(stored: dict[str, Any]) -> "Calibration":
        known = {name: stored[name] for name in Calibration.__dataclass_fields__ if name in stored}
        known["curve"] = [Cut(*cut) for cut in stored["curve"]]
        return Calibration(**known)

    def logits_by_class(self) -> Tensor | None:
        """A class that had no image has a row of NaN."""
        if self.mean_logits is None:
            return None
        values = np.frombuffer(base64.b64decode(self.mean_logits), "<f2").astype(np.float32)
        return torch.from_numpy(values).view(math.isqrt(len(values)), -1)


@torch.no_grad()
def calibrate(evaluator: Evaluator, network: Network, head: Head, rows: Ints, fitted_on: str) -> Calibration:
    """`network` gives the features. Of very many `rows`, in the order of their domains, it takes some evenly."""
    rows = rows[:: math.ceil(len(rows) / min(MOST_IMAGES, MOST_LOGITS // head.out_features))]
    rows, features = evaluator.through(network).features(rows, head.pooled)
    if not len(rows):
        raise TrainingError("none of the images to calibrate on can be read any more.")
    labels = torch.from_numpy(evaluator.split.labels_of(rows))
    features, logits = features.cpu(), head(features).cpu()
    reference = reference_of(
        features, logits, labels, evaluator.index.domain[rows], evaluator.index.headers["content"][rows]
    )
    return replace(fit_calibration(features, logits, labels, fitted_on), reference=reference.as_json())


def reference_of(features: Tensor, logits: Tensor, labels: Tensor, domains: Ints, contents: Ints) -> Reference:
    predicted = task_for(labels.ndim == 2).counts(logits).numpy() / len(logits)
    first = (labels.argmax(dim=1) if labels.ndim == 2 else labels).numpy()
    is_known = first != UNSEEN
    return Reference(features.numpy()[is_known], first[is_known], domains[is_known], contents[is_known], predicted)


def fit_calibration(features: Tensor, logits: Tensor, labels: Tensor, fitted_on: str) -> Calibration:
    """An image of a class that the model lacks is an error on the curve, and has no part in the rest."""
    if labels.ndim == 2:
        temperature, novelty = fit_temperature(logits, labels), fit_novelty(features, labels)
        thresholds = [best_threshold(*columns) for columns in zip(logits.T, labels.T, strict=True)]
        return Calibration(fitted_on, len(labels), temperature, [], thresholds, novelty)
    is_known = labels != UNSEEN
    temperature = fit_temperature(logits[is_known], labels[is_known])
    confidence, predicted = (logits / temperature).softmax(dim=1).max(dim=1)
    points = coverage_curve(confidence.numpy(), (predicted == labels).numpy(), POINTS)
    curve = [Cut(lowest - ROUNDING, kept, right) for lowest, kept, right in points]
    members, mean_logits = F.one_hot(labels[is_known], logits.shape[1]).float(), None
    if logits.shape[1] <= MOST_CLASSES:
        means = members.T @ logits[is_known] / members.sum(dim=0)[:, None]
        mean_logits = base64.b64encode(means.numpy().astype("<f2").tobytes()).decode()
    novelty = fit_novelty(features[is_known], members)
    return Calibration(fitted_on, len(labels), temperature, curve, None, novelty, mean_logits)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The T for which logits / T have the least loss (Guo et al., ICML 2017).

    Without a single error that would be 0, which claims a certainty that few images cannot show. It stays 1 then.
    """
    from scipy.optimize import minimize_scalar

    multilabel = labels.ndim == 2
    if torch.equal(task_for(multilabel).decide(logits), labels):
        return 1.0
    loss = F.binary_cross_entropy_with_logits if multilabel else F.cross_entropy
    logits, labels = logits.double(), labels.double() if multilabel else labels
    bounds = math.log(COLDEST), math.log(HOTTEST)
    best = minimize_scalar(lambda log: float(loss(logits / math.exp(log), labels)), bounds=bounds, method="bounded")
    return math.exp(best.x)


def best_threshold(logits: Tensor, is_present: Tensor) -> float:
    """The logit that gives one class its highest F1. It lies halfway between two images' logits."""
    from sklearn.metrics import precision_recall_curve

    if not is_present.any():
        return 0.0
    precision, recall, lowest = precision_recall_curve(is_present.numpy(), logits.numpy())
    best = int(np.argmax(precision[:-1] * recall[:-1] / np.maximum(precision[:-1] + recall[:-1], 1e-12)))
    return float(lowest[best] + (lowest[best - 1] if best else lowest[0] - 1)) / 2
