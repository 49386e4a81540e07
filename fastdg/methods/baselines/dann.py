"""DANN (Ganin et al., JMLR 2016): a discriminator learns to name a feature's domain, and the backbone to defeat it.

As in DomainBed, the two take turns. The classifier steps on CE − λ · L_d, and then the discriminator on its loss L_d.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, below_one, between, positive
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.objective import Loss, Samples, Setup
from fastdg.methods.step import Step


class DANN(Algorithm):
    class Keys:
        lam: float = at_least(0, default=1.0)
        width: int = between(1, 16384, default=256)
        depth: int = between(1, 16, default=3)
        dropout: float = below_one(0.0)
        discriminator_steps: int = between(1, 1000, default=1)
        lr: float | None = positive(None)
        weight_decay: float | None = at_least(0, default=None)

    needs = Needs(domains=2, sampling="every_source")
    presets = {"dann": {"optim.beta1": 0.5, "optim.beta2": 0.9}}  # as DomainBed steadies its two players

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        hidden = [self.hparams.width] * (self.hparams.depth - 1)
        self.discriminator = perceptron([setup.features, *hidden, setup.domains], self.hparams.dropout)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"discriminator": self.optimizer_for(self, lr=self.hparams.lr, weight_decay=self.hparams.weight_decay)}

    def phase_of(self, step: int) -> bool:
        """Whether it is the classifier's turn."""
        return (step + 1) % int(self.hparams.discriminator_steps + 1) == 0

    def update(self, step: Step) -> Loss:
        batch, is_classifiers_turn = step.batch, step.batch.phase
        with torch.set_grad_enabled(is_classifiers_turn):
            features, sfa = step.features_and_sfa()
        risk = batch.cross_entropy(step.head(features)) + sfa
        discriminator = self.discriminator_loss(features, batch)
        if is_classifiers_turn:
            step.descend(risk - self.hparams.lam * discriminator)
        else:
            step.descend(discriminator, "discriminator")
        return {"risk": risk, "discriminator": discriminator}

    def discriminator_loss(self, features: Tensor, batch: Samples) -> Tensor:
        return F.cross_entropy(self.discriminator(features), batch.domains)


def perceptron(sizes: list[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers with ReLU between them."""
    layers: list[nn.Module] = []
    for size in pairwise(sizes):
        layers += [nn.Linear(*size), nn.Sequential(nn.Dropout(dropout), nn.ReLU()) if dropout else nn.ReLU()]
    return nn.Sequential(*layers[:-1])
