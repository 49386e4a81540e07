"""IRMv1 (Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019): no domain should gain from rescaling the logits.

penalty = the mean over domains of  (∂/∂w risk(w · logits) at w = 1)²

The square is the product over two halves of a domain's batch, which is unbiased and may be negative (section 3.2).
"""

from torch import Tensor, nn

from fastdg.methods.objective import Loss, Objective, Samples, Setup


class IRM(Objective):
    def __init__(self, setup: Setup, lam: float, anneal: int) -> None:
        super().__init__(setup)
        setup.require("IRM", per_domain=2)
        self.lam, self.anneal = lam, anneal

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        logits = head(features)
        # The derivative in closed form, which saves a second backward pass.
        if batch.multilabel:
            slopes = batch.by_domain(((logits.sigmoid() - batch.labels) * logits).sum(dim=1))
        else:
            slopes = batch.by_domain((logits.softmax(dim=1) * logits).sum(dim=1, keepdim=True) - batch.at_label(logits))
        penalty = (slopes[:, 0::2].mean(dim=1) * slopes[:, 1::2].mean(dim=1)).mean()
        weight = self.lam if batch.step > self.anneal else 1
        return {"risk": self.risk(features, head, batch), "penalty": weight * penalty}

    def restarts_optimizer(self, step: int) -> bool:
        return step == self.anneal + 1  # Adam's moments are from gradients λ times smaller
