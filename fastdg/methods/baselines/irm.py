"""IRMv1 (Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019): no domain should gain from rescaling the logits.

penalty = the mean over domains of  (∂/∂w risk(w · logits) at w = 1)²

The square is the product over two halves of a domain's batch, which is unbiased and may be negative (section 3.2).
"""

import logging

from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least
from fastdg.methods.objective import Loss, Objective, Samples, Setup

log = logging.getLogger(__name__)


class AnnealedPenalty(Objective):
    """The risk and a penalty, whose weight is 1 for the first `anneal` steps and then `lam`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        name, anneal = setup.config.objective.name, self.hparams.anneal
        if anneal >= (steps := setup.config.train.steps) > 0:
            log.warning("%s.anneal=%d covers all %d steps, so %s.lam never applies", name, anneal, steps, name)

    def penalty(self, logits: Tensor, batch: Samples) -> Tensor:
        raise NotImplementedError

    def phase_of(self, step: int) -> bool:
        return bool(step > self.hparams.anneal)

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        penalty, weight = self.penalty(head(features), batch), self.hparams.lam if batch.phase else 1
        return {"risk": self.risk(features, head, batch), "penalty": weight * penalty}

    def restarts_optimizer(self, step: int) -> bool:
        return bool(step == self.hparams.anneal + 1)  # Adam's moments are from gradients λ times smaller


class IRM(AnnealedPenalty):
    class Keys:
        lam: float = at_least(0, default=100.0)
        anneal: int = at_least(0, default=500)

    needs = Needs(images_per_domain=2, sampling="by_domain")

    def penalty(self, logits: Tensor, batch: Samples) -> Tensor:
        # The derivative in closed form, which saves a second backward pass.
        if batch.multilabel:
            slopes = batch.by_domain(((logits.sigmoid() - batch.labels) * logits).sum(dim=1))
        else:
            slopes = batch.by_domain((logits.softmax(dim=1) * logits).sum(dim=1, keepdim=True) - batch.at_label(logits))
        return (slopes[:, 0::2].mean(dim=1) * slopes[:, 1::2].mean(dim=1)).mean()
