"""Labels that the other images contradict. Each image is judged by a classifier that was fitted without it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.config.presets import Settings
from fastdg.data.split import UNSEEN, all_rows
from fastdg.methods.probe import MOST_VALUES
from fastdg.model.labelled import labelled
from fastdg.run.model_file import SavedClassifier

RIDGE = 0.5
LISTED_SHARE = 0.1
FEWEST_IMAGES = 20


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
            and a `doubt`. That is the suggested class's score less the label's, and is near 1 in a plain case.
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
    """Each image's doubt, and its likeliest other class.

    The classes' scores are a ridge regression, which one wrong label pulls less than it does a logistic one. Its
    leverage takes each image out of the fit exactly (Allen, 1974), so one fit serves them all.
    """
    weights = 1 / labels.bincount()[labels].double()  # classes count the same, or a rare one would be doubted
    weights, width = weights / weights.mean(), features.shape[1]
    centre, rows = weights.to(features) @ features / len(labels), max(1, MOST_VALUES // max(classes, width))
    parts = list(zip(features.split(rows), labels.split(rows), weights[:, None].split(rows), strict=True))
    gram, sums = RIDGE * torch.eye(width).to(weights), weights.new_zeros(classes, width)
    for part, own, shares in parts:
        units = F.normalize(part - centre).double()
        gram += units.T @ (shares * units)
        sums.index_add_(0, own, shares * units)
    inverse, found = gram.inverse(), []
    for part, own, shares in parts:
        units = F.normalize(part - centre).double()
        leverage = shares * ((solved := units @ inverse) * units).sum(dim=1, keepdim=True)
        scores = (solved @ sums.T - leverage * F.one_hot(own, classes)) / (1 - leverage)
        other, suggested = scores.scatter(1, own[:, None], -math.inf).max(dim=1)
        found.append((other - scores.gather(1, own[:, None])[:, 0], suggested))
    doubt, suggested = map(torch.cat, zip(*found, strict=True))
    return doubt, suggested
