"""How unlike its classes an image is: the angle between its feature and the nearest class's mean direction.

The score is the share of the validation images that lay nearer. So one in twenty ordinary images is above 0.95.
"""

import base64
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

QUANTILES = 101


class Novelty(nn.Module):
    centre: Tensor  # [F]
    directions: Tensor  # [K, F], one for each class that has an image
    quantiles: Tensor  # of the validation images' distances

    def __init__(self, stored: dict[str, Any]) -> None:
        """`stored` is from `fit_novelty`."""
        super().__init__()
        directions = np.frombuffer(base64.b64decode(stored["directions"]), "<f2").astype(np.float32)
        self.register_buffer("centre", torch.tensor(stored["centre"]))
        self.register_buffer("directions", torch.from_numpy(directions).view(-1, len(self.centre)))
        self.register_buffer("quantiles", torch.tensor(stored["quantiles"]))

    def forward(self, features: Tensor) -> Tensor:
        distance, low, high = self.distance(features), self.quantiles[:-1], self.quantiles[1:]
        return ((distance[:, None] - low) / (high - low).clamp(min=1e-6)).clamp(0, 1).mean(dim=1)

    def distance(self, features: Tensor) -> Tensor:
        return 1 - (F.normalize(features.float() - self.centre, dim=1) @ self.directions.T).amax(dim=1)


def fit_novelty(features: Tensor, members: Tensor) -> dict[str, Any]:
    """`members` [N, C] is 1 for each image's classes. Gives what JSON can hold."""
    members = torch.cat([members, 1 - members.amax(dim=1, keepdim=True)], dim=1)  # to have no class is a class too
    members = members[:, members.any(dim=0)]
    centre = features.mean(dim=0)
    units = F.normalize(features - centre, dim=1)
    sums = members.T @ units
    # Each image is taken out of its own class's mean, or it would lie nearer than a new image does.
    products = units @ sums.T
    lengths = (sums.square().sum(dim=1) - 2 * members * products + members).clamp(min=1e-4).sqrt()
    distances = 1 - ((products - members) / lengths).amax(dim=1)
    return {
        "centre": centre.tolist(),
        "directions": base64.b64encode(F.normalize(sums, dim=1).numpy().astype("<f2").tobytes()).decode(),
        "quantiles": distances.quantile(torch.linspace(0, 1, QUANTILES)).tolist(),
    }
