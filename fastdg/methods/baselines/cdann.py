"""CDANN (Li et al., ECCV 2018), as DomainBed has it: DANN with a discriminator that is told the class.

L_d = Σₙ CE(M(zₙ + E[yₙ]), dₙ) / (C · the count of yₙ) + penalty · mean ‖∂ ΣCE / ∂(z + E[y])‖²

C is the batch's largest label plus one. The penalty is that of later versions of DomainBed. At 7df6f06 it is the slope
of a sum of probabilities that is constant, so it is zero whatever its weight.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, below_one, between, positive
from fastdg.methods.baselines.dann import DANN
from fastdg.methods.objective import Samples, Setup


class CDANN(DANN):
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
    presets = {"cdann": {"optim.beta1": 0.5, "optim.beta2": 0.9}}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.class_embedding = nn.Parameter(torch.randn(setup.classes, setup.features))

    def discriminator_loss(self, features: Tensor, batch: Samples) -> Tensor:
        is_of_class = (batch.labels[:, None] == torch.arange(self.setup.classes, device=features.device)).float()
        conditioned = features + is_of_class @ self.class_embedding
        losses = F.cross_entropy(self.discriminator(conditioned), batch.domains, reduction="none")
        loss = (losses / (is_of_class @ is_of_class.sum(dim=0))).sum() / (batch.labels.max() + 1)
        if not self.hparams.penalty:
            return loss
        (slope,) = torch.autograd.grad(losses.sum(), conditioned, create_graph=True)
        return loss + slope.square().sum(dim=1).mean().mul(self.hparams.penalty)
