"""How a folder of unlabelled images differs from what a model knows, and which of them to label."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize
from torch import Tensor

from fastdg.common.tracking import tracked
from fastdg.data.index import Ints
from fastdg.evaluation.drift import by_outliers, find_drift
from fastdg.evaluation.novelty import Novelty
from fastdg.evaluation.reference import Features
from fastdg.model.calibrate import known_images
from fastdg.model.figures import UNUSUAL
from fastdg.model.predictions import outputs
from fastdg.model.to_label import choose_to_label
from fastdg.run.model_file import SavedClassifier

SAMPLED = 3000  # images, whose features are kept. So memory does not grow with the folder
SHOWN = 12
BATCH = 64


class Seen(NamedTuple):
    """An image with the model's answer. `distance` is from the nearest class, and is what novelty ranks."""

    distance: float
    path: str
    label: str
    confidence: float


@dataclass(frozen=True)
class Audit:
    """How new images differ from the known ones, which are those that the model was calibrated on.

    Attributes:
        images: How many were read.
        skipped_files: How many files could not be.
        drift: Whether they differ, or `None` if there are too few images to tell.
        separation: How often a classifier ranks a new image above a known one. It is 0.5 by chance, and at most 1.
        p_value: That of the test for drift.
        unusual: The fraction of them whose novelty is above 0.95. Of the known images it is 0.05.
        classes: For each class, the fraction of the `known` and of the `new` images that the model gives it.
        typical: An image from the middle of each of the folder's clusters, with its `path`, `label` and `confidence`.
        strangest: The same for those that are least like any class.
        teach: The paths of the images to label for teaching.
        measure: The paths of those to label for measuring.
    """

    images: int
    skipped_files: int
    drift: bool | None
    separation: float | None
    p_value: float | None
    unusual: float
    classes: dict[str, dict[str, float]]
    typical: list[Seen]
    strangest: list[Seen]
    teach: list[str]
    measure: list[str]


class _Sample:
    """Any image so far is equally likely to be among these (Vitter's algorithm R)."""

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self.features, self.count, self._rng = np.empty((SAMPLED, width), np.float32), 0, rng
        self.seen: list[Seen] = []

    def add(self, seen: Seen, features: Features) -> None:
        self.count += 1
        if (place := self.count - 1 if self.count <= SAMPLED else int(self._rng.integers(self.count))) < SAMPLED:
            self.features[place], self.seen[place : place + 1] = features, [seen]


def compare(model: SavedClassifier, paths: Iterable[str], teach: int, measure: int, seed: int) -> Audit:
    calibration, known = known_images(model)
    novelty, rng = Novelty(calibration.novelty).to(model.head.weight.device), np.random.default_rng(seed)

    def described(features: Tensor) -> dict[str, Tensor]:
        logits = model.head(features)
        shares = model.task.probabilities(logits / calibration.temperature)
        found = {"features": features, "logits": logits, "shares": shares, "novelty": novelty(features)}
        return found | {"distance": novelty.distance(features)}

    sample, counts, unusual, skipped = _Sample(model.head.pooled, rng), np.zeros(len(model.classes)), 0, 0
    strangest: list[Seen] = []
    beyond = 0
    with tracked("auditing", unit="files") as advance:
        for batch in outputs(model, paths, described, BATCH, None):
            for row in (read := np.flatnonzero(~batch["errors"].astype(bool))):
                answer = model.classes[batch["logits"][row].argmax()], float(batch["shares"][row].max())
                sample.add(
                    seen := Seen(float(batch["distance"][row]), batch["paths"][row], *answer), batch["features"][row]
                )
                (heapq.heappush if len(strangest) < SHOWN else heapq.heappushpop)(strangest, seen)
            counts += model.task.counts(torch.from_numpy(batch["logits"][read])).numpy()
            unusual += int((batch["novelty"][read] > UNUSUAL).sum())
            beyond += int((batch["distance"][read] > calibration.novelty["quantiles"][-1]).sum())
            skipped += len(batch["paths"]) - len(read)
            advance(len(batch["paths"]))

    features = sample.features[: len(sample.seen)]
    with torch.no_grad():
        both = torch.from_numpy(np.concatenate([known.features, features])).to(model.head.weight.device)
        drift = find_drift(known, features, model.head(both).argmax(dim=1).cpu().numpy())
    drift = drift if drift.is_testable else by_outliers(beyond, sample.count)
    to_teach, to_measure = choose_to_label(features, teach, measure, rng)
    shares = zip(model.classes, known.predicted.tolist(), (counts / sample.count).tolist(), strict=True)
    return Audit(
        images=sample.count,
        skipped_files=skipped,
        drift=drift.is_found if drift.is_testable else None,
        separation=drift.separation if drift.is_testable and not math.isnan(drift.separation) else None,
        p_value=drift.p_value if drift.is_testable else None,
        unusual=unusual / sample.count,
        classes={name: {"known": before, "new": now} for name, before, now in shares},
        typical=[sample.seen[row] for row in central(features, SHOWN, seed)],
        strangest=sorted(strangest, reverse=True),
        teach=[sample.seen[row].path for row in to_teach],
        measure=[sample.seen[row].path for row in to_measure],
    )


def central(features: Features, count: int, seed: int) -> Ints:
    """The image nearest to the centre of each of that many clusters, with the largest cluster first."""
    count = min(count, len(np.unique(features, axis=0)))
    units = normalize(features - features.mean(axis=0))
    clusters = KMeans(count, n_init=3, random_state=seed).fit(units)
    distances = np.linalg.norm(units - clusters.cluster_centers_[clusters.labels_], axis=1)
    order = np.lexsort([distances, clusters.labels_])
    _, firsts, sizes = np.unique(clusters.labels_[order], return_index=True, return_counts=True)
    chosen: Ints = order[firsts[np.argsort(-sizes, kind="stable")]]
    return chosen
