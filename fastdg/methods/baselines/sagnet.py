"""SagNet (Nam, Lee, Park, Yoon and Yoo, CVPR 2021): classify by content, and leave nothing of the class in the style.

content:    the head classifies z under a blend of its own style and another sample's           equations 3 to 6
style:      a second head classifies another sample's content under z's style                   equations 7 and 8
adversary:  the backbone makes that head's prediction uniform                                   equation 9

As in DomainBed, z is the pooled feature, and its style is its mean and deviation.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least
from fastdg.methods.objective import Loss, Objective, Samples, Setup

EPSILON = 1e-5


class SagNet(Objective):
    class Keys:
        lam: float = at_least(0, default=0.1)

    needs = Needs(one_label=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.style_head = nn.Linear(setup.features, setup.classes)

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        count = self.setup.domains * self.setup.per_domain
        return {"other": rng.permutation(count), "alpha": rng.random((count, 1))}

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        variance, mu = torch.var_mean(features, dim=1, correction=0, keepdim=True)
        sigma = (variance + EPSILON).sqrt()
        content = (features - mu) / sigma
        other, alpha = batch.drawn["other"], batch.drawn["alpha"]
        other_style = content * torch.lerp(sigma[other], sigma, alpha) + torch.lerp(mu[other], mu, alpha)
        other_content = content[other].detach() * sigma + mu

        # Each of the last two terms trains one player and holds the other still.
        guesses = F.linear(other_content, self.style_head.weight.detach(), self.style_head.bias.detach())
        return {
            "risk": self.risk(other_style, head, batch),
            "style": self.risk(other_content.detach(), self.style_head, batch),
            "adversary": -self.hparams.lam * guesses.log_softmax(dim=1).mean(),
        }
