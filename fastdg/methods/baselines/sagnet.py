"""SagNet (Nam, Lee, Park, Yoon and Yoo, CVPR 2021): classify by content, and leave nothing of the class in the style.

content:    the head classifies z under a blend of its own style and another sample's           equations 3 to 6
style:      a second head classifies another sample's content under z's style                   equations 7 and 8
adversary:  the backbone makes that head's prediction uniform                                   equation 9

As in DomainBed, z is the pooled feature, and its style is its mean and deviation.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.methods.objective import Loss, Objective, Samples, Setup

EPSILON = 1e-5


class SagNet(Objective):
    def __init__(self, setup: Setup, lam: float) -> None:
        super().__init__(setup)
        self.lam, self.style_head = lam, nn.Linear(setup.features, setup.classes)

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        variance, mu = torch.var_mean(features, dim=1, correction=0, keepdim=True)
        sigma = (variance + EPSILON).sqrt()
        content = (features - mu) / sigma
        other, alpha = batch.tensor(batch.rng.permutation(len(mu))), batch.tensor(batch.rng.random((len(mu), 1)))
        other_style = content * torch.lerp(sigma[other], sigma, alpha) + torch.lerp(mu[other], mu, alpha)
        other_content = content[other].detach() * sigma + mu

        # Each of the last two terms trains one player and holds the other still.
        guesses = F.linear(other_content, self.style_head.weight.detach(), self.style_head.bias.detach())
        return {
            "risk": self.risk(other_style, head, batch),
            "style": self.risk(other_content.detach(), self.style_head, batch),
            "adversary": -self.lam * guesses.log_softmax(dim=1).mean(),
        }
