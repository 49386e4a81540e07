"""Labels that the other images contradict. Each image is judged by a probe that was fitted without it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.config.presets import Settings
from fastdg.data.split import UNSEEN, all_rows
from fastdg.methods.probe import fit_probe
from fastdg.model.labelled import labelled
from fastdg.run.model_file import SavedClassifier

FOLDS = 10
L2 = 1e-3
ITERATIONS = 100
LISTED_SHARE = 0.1
FEWEST_IMAGES = 2 * FOLDS


class Suspect(NamedTuple):
    path: str
    label: str
    suggested: str
    doubt: float


@dataclass(frozen=True)
class LabelAudit:
    """The labels that are most likely to be wrong.

    Attributes:
        images: How many images were checked.
        contradicted: For how many of them another class is likelier than their label.
        suspects: The most doubtful tenth, each with its `path`, its `label`, the likeliest other class as `suggested`
            and a `doubt`. That is the probability of the suggested class less that of the label, from -1 to 1.
    """

    images: int
    contradicted: int
    suspects: list[Suspect]


def find_wrong_labels(model: SavedClassifier, given: Settings) -> LabelAudit:
    """A run's target is left out: labels that were corrected to suit a model would flatter it."""
    if model.multilabel:
        raise UserError("looking for wrong labels needs one class for each image, and this model allows several.")
    with labelled(model, given, "audit", sources_only=True) as data:
        index, split = data.evaluator.index, data.evaluator.split
        parts = [split.train, split.validation] if split.train else data.sets.values()
        rows = np.unique(np.concatenate([all_rows({}), *map(all_rows, parts)]))
        rows = rows[split.label[rows] != UNSEEN]
        if len(rows) < FEWEST_IMAGES:
            raise UserError(f"looking for wrong labels needs {FEWEST_IMAGES} images, and there are {len(rows)}.")
        rows, features = data.evaluator.through(data.network.features).features(rows, model.head.pooled)
    labels = torch.from_numpy(split.label[rows]).to(features.device)
    doubt, suggested = doubts(features, labels, len(model.classes))
    suspects = [
        Suspect(index.path(rows[n]), model.classes[labels[n]], model.classes[suggested[n]], float(doubt[n]))
        for n in doubt.argsort(descending=True, stable=True)[: math.ceil(LISTED_SHARE * len(rows))].tolist()
    ]
    return LabelAudit(len(rows), int((doubt > 0).sum()), suspects)


def doubts(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each image's doubt, and its likeliest other class. Classes count the same, or a rare one would be doubted."""
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(labels))).to(labels.device)
    fold = order[labels[order].argsort(stable=True)].argsort() % FOLDS  # the images of a class take turns
    doubt, suggested = torch.empty_like(features[:, 0]), torch.empty_like(labels)
    with tracked("fitting probes", FOLDS, "probes") as advance:
        for held in (fold == number for number in range(FOLDS)):
            weights = ~held / labels[~held].bincount(minlength=classes).clamp(min=1)[labels]
            weights = weights[None] / weights.sum()
            head = fit_probe(features[None], labels, weights, classes, L2, iterations=ITERATIONS, holds_bias=True)
            shares, own = F.linear(features[held], *head).softmax(dim=1), labels[held, None]
            other, suggested[held] = shares.scatter(1, own, -1).max(dim=1)
            doubt[held] = other - shares.gather(1, own)[:, 0]
            advance(1)
    return doubt, suggested
