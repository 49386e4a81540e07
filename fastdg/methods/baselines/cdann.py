"""CDANN (Li et al., ECCV 2018), as DomainBed has it: hide the domain from a discriminator that is told the class.

L_d = Σₙ CE(M(zₙ + E[yₙ]), dₙ) / (C · the count of yₙ) + penalty · mean ‖∂ ΣCE / ∂(z + E[y])‖²

The two take turns. The classifier steps on CE − λ · L_d, and then M and E take their steps on L_d.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.dann import perceptron
from fastdg.methods.objective import Loss, Samples, Setup
from fastdg.methods.update import Step


class CDANN(Algorithm):
    def __init__(
        self,
        setup: Setup,
        lam: float,
        width: int,
        depth: int,
        dropout: float,
        penalty: float,
        discriminator_steps: int,
        **optimizer: float | None,
    ) -> None:
        super().__init__(setup)
        setup.require("CDANN", domains=2)
        self.lam, self.penalty, self.discriminator_steps, self.optimizer = lam, penalty, discriminator_steps, optimizer
        self.discriminator = perceptron([setup.features, *[width] * (depth - 1), setup.domains], dropout)
        self.class_embedding = nn.Parameter(torch.randn(setup.classes, setup.features))

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"discriminator": self.optimizer_for(self.discriminator, self.class_embedding, **self.optimizer)}

    def update(self, step: Step) -> Loss:
        batch = step.batch
        is_classifiers_turn = batch.step % (self.discriminator_steps + 1) == self.discriminator_steps
        with torch.set_grad_enabled(is_classifiers_turn):
            features, sfa = step.features_and_sfa(step.images)
        risk = batch.cross_entropy(step.head(features)) + sfa
        discriminator = self.discriminator_loss(features, batch)
        if is_classifiers_turn:
            step.descend(risk - self.lam * discriminator)
        else:
            step.descend(discriminator, "discriminator")
        return {"risk": risk, "discriminator": discriminator}

    def discriminator_loss(self, features: Tensor, batch: Samples) -> Tensor:
        is_of_class = (batch.labels[:, None] == torch.arange(self.setup.classes, device=features.device)).float()
        conditioned = features + is_of_class @ self.class_embedding
        losses = F.cross_entropy(self.discriminator(conditioned), batch.domains, reduction="none")
        loss = (losses / (is_of_class @ is_of_class.sum(dim=0))).sum() / self.setup.classes
        if not self.penalty:
            return loss
        (slope,) = torch.autograd.grad(losses.sum(), conditioned, create_graph=True)
        return loss + self.penalty * slope.square().sum(dim=1).mean()
