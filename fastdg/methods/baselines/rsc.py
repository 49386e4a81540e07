"""RSC (Huang, Wang, Xing and Huang, ECCV 2020): mute the features that the true class leans on most.

g = ∂ logit_y / ∂z;        z̃ = z, with the elements of the largest g set to zero        equations 1 to 3

Only the samples whose probability this lowers most are muted (section 3.3). As in DomainBed, z is the pooled feature.
"""

import math

import torch
from torch import Tensor, nn

from fastdg.config.fields import Needs, between
from fastdg.methods.objective import Loss, Objective, Samples


class RSC(Objective):
    class Keys:
        feature_drop: float = between(0, 1, default=1 / 3)
        batch_drop: float = between(0, 1, default=1 / 3)

    needs = Needs(one_label=True)

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        with torch.no_grad():
            slopes = head.weight[batch.labels]  # the head is linear, so g is a row of it
            muted = _largest(slopes, self.hparams.feature_drop)
            before, after = (batch.at_label(head(z).softmax(dim=1)) for z in (features, features * ~muted))
            muted &= _largest((before - after).T, self.hparams.batch_drop).T
        return self.risk(features * ~muted, head, batch)


def _largest(values: Tensor, share: float) -> Tensor:
    """Marks the values of each row that reach its percentile 100 · (1 − share), as NumPy interpolates that."""
    count = 1 + math.floor(share * (values.shape[1] - 1) + 1e-9)
    return values >= values.topk(count, dim=1).values[:, -1:]
