"""DANN (Ganin et al., JMLR 2016): a discriminator learns to name a feature's domain, and the backbone to defeat it.

Both learn in one backward pass. The discriminator's gradient reaches the backbone multiplied by −λ (section 4.2).
"""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.methods.objective import Loss, Objective, Samples, Setup


class DANN(Objective):
    _capturable = True

    def __init__(self, setup: Setup, lam: float, width: int, depth: int) -> None:
        super().__init__(setup)
        setup.require("DANN", domains=2)
        self.lam, self.discriminator = lam, perceptron([setup.features, *[width] * (depth - 1), setup.domains])

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        domain_loss = F.cross_entropy(self.discriminator(reverse_gradient(features, self.lam)), batch.domains)
        return {"risk": self.risk(features, head, batch), "discriminator": domain_loss}


def reverse_gradient(features: Tensor, lam: float = 1.0) -> Tensor:
    return features.detach() - lam * (features - features.detach())


def perceptron(sizes: list[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers with ReLU between them."""
    layers: list[nn.Module] = []
    for size in pairwise(sizes):
        layers += [nn.Linear(*size), nn.Sequential(nn.Dropout(dropout), nn.ReLU()) if dropout else nn.ReLU()]
    return nn.Sequential(*layers[:-1])
