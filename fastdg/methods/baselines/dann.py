"""DANN (Ganin et al., JMLR 2016): a discriminator learns to name a feature's domain, and the backbone to defeat it.

Both learn in one backward pass. The discriminator's gradient reaches the backbone multiplied by −λ (section 4.2).
"""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, between
from fastdg.methods.objective import Loss, Objective, Samples, Setup


class DANN(Objective):
    class Keys:
        lam: float = at_least(0, default=1.0)
        width: int = between(1, 16384, default=256)
        depth: int = between(1, 16, default=3)

    needs = Needs(domains=2, sampling="every_source")
    presets = {"dann": {"optim.beta1": 0.5, "optim.beta2": 0.9}}  # as DomainBed steadies its two players

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.discriminator = perceptron(
            [setup.features, *[self.hparams.width] * (self.hparams.depth - 1), setup.domains]
        )

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        domain_loss = F.cross_entropy(self.discriminator(reverse_gradient(features, self.hparams.lam)), batch.domains)
        return {"risk": self.risk(features, head, batch), "discriminator": domain_loss}


def reverse_gradient(features: Tensor, lam: float = 1.0) -> Tensor:
    return features.detach() - lam * (features - features.detach())


def perceptron(sizes: list[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers with ReLU between them."""
    layers: list[nn.Module] = []
    for size in pairwise(sizes):
        layers += [nn.Linear(*size), nn.Sequential(nn.Dropout(dropout), nn.ReLU()) if dropout else nn.ReLU()]
    return nn.Sequential(*layers[:-1])
