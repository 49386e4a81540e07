"""MLDG (Li, Yang, Song and Hospedales, AAAI 2018): a step on one source should also help on another.

The step is on the mean over pairs of sources (i, j) of  ∇Lᵢ(θ) + β · ∇Lⱼ(θ′),  where θ′ is θ after an inner step on i.

As in DomainBed, it is first-order, and each source is paired with the next in a random ring.
"""

import numpy as np
import torch

from fastdg.methods.algorithm import Algorithm
from fastdg.methods.gradient import Gradient
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.update import Step


class MLDG(Algorithm):
    _passes_single_sources = True

    def __init__(self, setup: Setup, beta: float) -> None:
        super().__init__(setup)
        setup.require("MLDG", domains=2)
        self.beta = beta

    def update(self, step: Step) -> Loss:
        ring = step.batch.rng.permutation(self.setup.domains)
        total, meta_train, meta_test = Gradient(), [], []
        for i, j in zip(ring, np.roll(ring, -1), strict=True):
            meta_train.append(step.domain_risk(i))
            g = step.gradient(meta_train[-1])
            with step.inner_step(g):
                meta_test.append(self.beta * step.domain_risk(j))
                total = total + g + step.gradient(meta_test[-1])
        step.apply(total * (1 / len(ring)) + step.sfa_gradient())
        return {"risk": torch.stack(meta_train).mean(), "meta_test": torch.stack(meta_test).mean()}
