"""MLDG (Li, Yang, Song and Hospedales, AAAI 2018): a step on one source should also help on another.

The step is on the mean over pairs of sources (i, j) of  ∇Lᵢ(θ) + β · ∇Lⱼ(θ′),  where θ′ is θ after an inner step on i.

As in DomainBed, it is first-order, and each source is paired with the next in a random ring. Every pass there is
through a copy of the network, so batch norm's running statistics never move.
"""

import logging

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastdg.config.fields import Needs, at_least, auto_or_bool
from fastdg.methods.algorithm import Algorithm
from fastdg.methods.gradient import Gradient
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step

log = logging.getLogger(__name__)


class MLDG(Algorithm):
    class Keys:
        beta: float = at_least(0, default=1.0)
        updates_bn: bool | str = auto_or_bool()

    needs = Needs(domains=2, sampling="by_domain", sources_apart=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        updates = setup.config.data.is_wilds if self.hparams.updates_bn == "auto" else self.hparams.updates_bn
        self.holds_statistics = setup.has_live_norms and not updates
        if self.holds_statistics:
            log.warning(
                "as in DomainBed, mldg leaves batch norm's statistics as they began, and is evaluated with those. "
                "To have them follow the training, set mldg.updates_bn=true"
            )

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        return {"ring": rng.permutation(self.setup.domains)}

    def update(self, step: Step) -> Loss:
        ring = step.batch.drawn["ring"]
        norms = step.classifier.live_norms() if self.holds_statistics else []
        held = {buffer: buffer.clone() for norm in norms for buffer in norm.buffers()}
        total, meta_train, meta_test = Gradient(), [], []
        for i, j in zip(ring, ring.roll(-1), strict=True):
            meta_train.append(step.domain_risk(i))
            g = step.gradient(meta_train[-1])
            with step.inner_step(g):
                meta_test.append(self.hparams.beta * step.domain_risk(j))
                total = total + g + step.gradient(meta_test[-1])
        step.apply(total * (1 / len(ring)) + step.sfa_gradient())
        if held:
            torch._foreach_copy_([*held], [*held.values()])
        return {"risk": torch.stack(meta_train).mean(), "meta_test": torch.stack(meta_test).mean()}
