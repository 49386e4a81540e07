"""Mixup across domains (Zhang et al., ICLR 2018; Yan et al., 2020): train on blends of two images and of their labels.

x = λ · x_a + (1 − λ) · x_b,        y = λ · y_a + (1 − λ) · y_b,        λ ~ Beta(α, α)

As in DomainBed, the domains stand in a random ring, and each blends with the next under one λ. Each pair has
its own batch statistics.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastdg.config.fields import positive
from fastdg.methods.objective import Objective, Samples, Setup


class Mixup(Objective):
    class Keys:
        alpha: float = positive(0.2)

    _domains_apart = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.require("Mixup", per_domain=2 if setup.domains == 1 else 1)
        self.in_ring_order = setup.has_live_norms  # the later a pair passes, the more of it the running statistics keep

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        ring, count, alpha = rng.permutation(self.setup.domains), self.setup.per_domain, self.hparams.alpha
        following = np.roll(ring, -1)[ring.argsort()]
        places = np.roll(np.arange(count), 1)  # so that a single domain blends with itself
        drawn: dict[str, NDArray[Any]] = {"partners": following[:, None] * count + places}
        drawn["lam"] = rng.beta(alpha, alpha, len(ring))[:, None].repeat(count, axis=1)
        if self.in_ring_order:
            drawn = {name: each[ring] for name, each in drawn.items()}
            drawn["firsts"] = ring[:, None] * count + np.arange(count)
        return {name: each.ravel() for name, each in drawn.items()}

    def mix(self, images: Tensor, batch: Samples) -> tuple[Tensor, Tensor]:
        partners, lam, rows = batch.drawn["partners"], batch.drawn["lam"], batch.shard.rows
        whole, labels = batch.shard.gather(images), batch.labels
        if not batch.multilabel:
            labels = (labels[:, None] == torch.arange(self.setup.classes, device=images.device)).float()
        own_labels = labels
        if self.in_ring_order:
            images, own_labels = whole[batch.drawn["firsts"][rows]], labels[batch.drawn["firsts"]]
        blends = torch.lerp(whole[partners[rows]] / 255, images / 255, lam[rows, None, None, None])
        return blends, torch.lerp(labels[partners], own_labels, lam[:, None])
