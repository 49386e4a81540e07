"""MLDG (Li, Yang, Song and Hospedales, AAAI 2018): a step on one source should also help on another.

The step is on the mean over pairs of sources (i, j) of  ∇Lᵢ(θ) + β · ∇Lⱼ(θ′),  where θ′ is θ after an inner step on i.

As in DomainBed, it is first-order, and each source is paired with the next in a random ring.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastdg.config.fields import Needs, at_least
from fastdg.methods.algorithm import Algorithm
from fastdg.methods.gradient import Gradient
from fastdg.methods.objective import Loss
from fastdg.methods.step import Step


class MLDG(Algorithm):
    class Keys:
        beta: float = at_least(0, default=1.0)

    needs = Needs(domains=2, sampling="by_domain", sources_apart=True)

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        return {"ring": rng.permutation(self.setup.domains)}

    def update(self, step: Step) -> Loss:
        ring = step.batch.drawn["ring"]
        total, meta_train, meta_test = Gradient(), [], []
        for i, j in zip(ring, ring.roll(-1), strict=True):
            meta_train.append(step.domain_risk(i))
            g = step.gradient(meta_train[-1])
            with step.inner_step(g):
                meta_test.append(self.hparams.beta * step.domain_risk(j))
                total = total + g + step.gradient(meta_test[-1])
        step.apply(total * (1 / len(ring)) + step.sfa_gradient())
        return {"risk": torch.stack(meta_train).mean(), "meta_test": torch.stack(meta_test).mean()}
