"""The features of some labelled images that a model was not trained on. Its file keeps them, to compare others with."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.data.index import Ints

MOST_IMAGES, MOST_VALUES = 512, 2**20
TYPES = {"features": "<f2", "labels": "<i4", "domains": "<i4", "contents": "<i8", "predicted": "<f8"}
LARGEST = float(np.finfo(np.float16).max)

Features = NDArray[np.float32]  # [N, F]


@dataclass(frozen=True)
class Reference:
    features: Features
    labels: Ints  # of several, the first
    domains: Ints
    contents: Ints  # the hashes of their files
    predicted: NDArray[np.float64]  # for each class, the share of all the images that got it, kept or not

    @staticmethod
    def of_json(stored: dict[str, str]) -> "Reference":
        arrays: dict[str, Any] = {name: np.frombuffer(base64.b64decode(stored[name]), TYPES[name]) for name in TYPES}
        features = arrays["features"].astype(np.float32).reshape(len(arrays["labels"]), -1)
        return Reference(**arrays | {"features": features})

    def as_json(self) -> dict[str, str]:
        """Of too many images, it keeps as many of each class and domain as it can."""
        cells = np.unique(np.column_stack([self.labels, self.domains]), axis=0, return_inverse=True)[1].ravel()
        order = np.random.default_rng(0).permutation(len(cells))
        order = order[cells[order].argsort(kind="stable")]
        turn = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
        most = min(MOST_IMAGES, MOST_VALUES // self.features.shape[1])
        kept = np.sort(order[np.lexsort([np.random.default_rng(1).random(len(order)), turn])][:most])
        arrays = (
            self.features[kept].clip(-LARGEST, LARGEST),
            self.labels[kept],
            self.domains[kept],
            self.contents[kept],
            self.predicted,
        )
        return {
            name: base64.b64encode(array.astype(kind).tobytes()).decode()
            for (name, kind), array in zip(TYPES.items(), arrays, strict=True)
        }
