"""Mixup across domains (Zhang et al., ICLR 2018; Yan et al., 2020): train on blends of two images and of their labels.

x = λ · x_a + (1 − λ) · x_b,        y = λ · y_a + (1 − λ) · y_b,        λ ~ Beta(α, α)

As in DomainBed, the domains stand in a random ring, and each blends with the next under one λ.
"""

import numpy as np
import torch
from torch import Tensor

from fastdg.methods.objective import Objective, Samples, Setup


class Mixup(Objective):
    def __init__(self, setup: Setup, alpha: float) -> None:
        super().__init__(setup)
        setup.require("Mixup", per_domain=2 if setup.domains == 1 else 1)
        self.alpha = alpha

    def mix(self, images: Tensor, batch: Samples) -> tuple[Tensor, Tensor]:
        ring, rows = batch.rng.permutation(self.setup.domains), batch.shard.rows
        following = np.roll(ring, -1)[ring.argsort()]
        places = np.roll(np.arange(batch.per_domain), 1)  # so that a single domain blends with itself
        partners = batch.tensor((following[:, None] * batch.per_domain + places).ravel())
        lam = batch.tensor(batch.rng.beta(self.alpha, self.alpha, len(ring)).repeat(batch.per_domain))

        blends = torch.lerp(batch.shard.gather(images)[partners[rows]] / 255, images / 255, lam[rows, None, None, None])
        labels = batch.labels
        if not batch.multilabel:
            labels = (labels[:, None] == torch.arange(self.setup.classes, device=images.device)).float()
        return blends, torch.lerp(labels[partners], labels, lam[:, None])
