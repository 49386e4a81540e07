"""MixStyle (Zhou, Yang, Qiao and Xiang, ICLR 2021): give a feature map a blend of its own style and another's.

ẑ = (λσ + (1 − λ)σ′) · (z − μ) / σ + λμ + (1 − λ)μ′,        λ ~ Beta(α, α) for each sample

μ and σ are each channel's, over the pixels, and pass no gradient. The other sample comes from a random shuffle.
"""

import torch
from torch import Tensor

from fastdg.config.fields import Needs, between, positive
from fastdg.methods.objective import Objective, Samples, Setup

EPSILON = 1e-6
# A policy can make a view flat. The paper's ε would multiply that view's gradient by about 1,000 at each layer.
EPSILON_UNDER_A_POLICY = 1e-2


class MixStyle(Objective):
    class Keys:
        p: float = between(0, 1, default=0.5)
        alpha: float = positive(0.1)
        layers: list[str] | None = None
        eps: float | None = positive(None)

    needs = Needs(same_work=False)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.layers = self.hparams.layers
        self.eps = self.hparams.eps or (EPSILON if setup.config.augment.policy == "none" else EPSILON_UNDER_A_POLICY)

    def at_layer(self, z: Tensor, batch: Samples) -> Tensor:
        if batch.rng.random() >= self.hparams.p:
            return z
        variance, mu = torch.var_mean(z.detach().float(), dim=2, correction=0, keepdim=True)
        sigma, count, rows = (variance + self.eps).sqrt(), batch.shard.total, batch.shard.rows
        own = torch.stack([mu, sigma], dim=1)
        others = batch.shard.gather(own)[batch.tensor(batch.rng.permutation(count)[rows])]
        lam = batch.tensor(batch.rng.beta(self.hparams.alpha, self.hparams.alpha, count)[rows])
        mixed_mu, mixed_sigma = torch.lerp(others, own, lam[:, None, None, None]).unbind(dim=1)
        return torch.addcmul(mixed_mu, z - mu, mixed_sigma / sigma)
