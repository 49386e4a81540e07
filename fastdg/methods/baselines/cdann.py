"""CDANN (Li et al., ECCV 2018), as DomainBed has it: hide the domain from a discriminator that is told the class.

L_d = Σₙ CE(M(zₙ + E[yₙ]), dₙ) / (C · the count of yₙ) + penalty · mean ‖∂ ΣCE / ∂(z + E[y])‖²

The two take turns. The classifier steps on CE − λ · L_d, and then M and E take their steps on L_d.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, below_one, between, positive
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.dann import perceptron
from fastdg.methods.objective import Loss, Samples, Setup
from fastdg.methods.step import Step


class CDANN(Algorithm):
    class Keys:
        lam: float = at_least(0, default=1.0)
        width: int = between(1, 16384, default=256)
        depth: int = between(1, 16, default=3)
        dropout: float = below_one(0.0)
        penalty: float = at_least(0, default=0.0)
        discriminator_steps: int = between(1, 1000, default=1)
        lr: float | None = positive(None)
        weight_decay: float | None = at_least(0, default=None)

    needs = Needs(domains=2, sampling="every_source", one_label=True)
    presets = {"cdann": {"optim.beta1": 0.5, "optim.beta2": 0.9}}  # as DomainBed steadies its two players

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        hidden = [self.hparams.width] * (self.hparams.depth - 1)
        self.discriminator = perceptron([setup.features, *hidden, setup.domains], self.hparams.dropout)
        self.class_embedding = nn.Parameter(torch.randn(setup.classes, setup.features))

    def optimizers(self) -> dict[str, OwnOptimizer]:
        keys = {"lr": self.hparams.lr, "weight_decay": self.hparams.weight_decay}
        return {"discriminator": self.optimizer_for(self.discriminator, self.class_embedding, **keys)}

    def phase_of(self, step: int) -> bool:
        """Whether it is the classifier's turn."""
        return (step + 1) % int(self.hparams.discriminator_steps + 1) == 0

    def update(self, step: Step) -> Loss:
        batch, is_classifiers_turn = step.batch, step.batch.phase
        with torch.set_grad_enabled(is_classifiers_turn):
            features, sfa = step.features_and_sfa(step.images)
        risk = batch.cross_entropy(step.head(features)) + sfa
        discriminator = self.discriminator_loss(features, batch)
        if is_classifiers_turn:
            step.descend(risk - self.hparams.lam * discriminator)
        else:
            step.descend(discriminator, "discriminator")
        return {"risk": risk, "discriminator": discriminator}

    def discriminator_loss(self, features: Tensor, batch: Samples) -> Tensor:
        is_of_class = (batch.labels[:, None] == torch.arange(self.setup.classes, device=features.device)).float()
        conditioned = features + is_of_class @ self.class_embedding
        losses = F.cross_entropy(self.discriminator(conditioned), batch.domains, reduction="none")
        loss = (losses / (is_of_class @ is_of_class.sum(dim=0))).sum() / self.setup.classes
        if not self.hparams.penalty:
            return loss
        (slope,) = torch.autograd.grad(losses.sum(), conditioned, create_graph=True)
        return loss + slope.square().sum(dim=1).mean().mul(self.hparams.penalty)
