"""MMD (Li, Pan, Wang and Kot, CVPR 2018): bring the domains' features together in a kernel's space.

penalty = the mean over pairs of domains of  E k(a, a′) + E k(b, b′) − 2 E k(a, b)
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least
from fastdg.methods.objective import Loss, Objective, Samples

BANDWIDTHS = (1e-3, 1e-2, 1e-1, 1, 1e1, 1e2, 1e3)  # k(a, b) = Σ exp(−γ ‖a − b‖²) over these, as in DomainBed


class MMD(Objective):
    class Keys:
        gamma: float = at_least(0, default=1.0)

    needs = Needs(domains=2, sampling="by_domain")
    _domains_apart = True

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        penalty = mean_discrepancy(features, batch, BANDWIDTHS)
        return {"risk": self.risk(features, head, batch), "penalty": self.hparams.gamma * penalty}


def mean_discrepancy(features: Tensor, batch: Samples, bandwidths: Sequence[float]) -> Tensor:
    centred = features - features.mean(dim=0)  # the same distances, with less lost to rounding
    distances = squared_distances(centred @ centred.T).clamp(min=0)
    kernel = torch.stack([torch.exp(-bandwidth * distances) for bandwidth in bandwidths]).sum(dim=0)
    return mean_over_pairs(block_sums(kernel, batch) / batch.per_domain**2)


def squared_distances(products: Tensor) -> Tensor:
    """From the inner products [N, N]. The diagonal is exactly zero."""
    return products.diagonal()[:, None] + products.diagonal() - 2 * products


def block_sums(matrix: Tensor, batch: Samples) -> Tensor:
    """[B, B] -> [D, D]"""
    return batch.by_domain(batch.by_domain(matrix).sum(dim=1).T).sum(dim=1)


def mean_over_pairs(products: Tensor) -> Tensor:
    """Of the squared distance between two domains, from their inner products [D, D]."""
    return squared_distances(products).sum() / (len(products) * (len(products) - 1))
