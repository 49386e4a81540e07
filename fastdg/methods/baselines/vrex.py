"""V-REx (Krueger et al., ICML 2021): every domain should have the same risk.

penalty = the variance over domains of their risks

As in DomainBed, its weight rises and the optimiser restarts as IRM's do.
"""

from torch import Tensor

from fastdg.config.fields import Needs, at_least
from fastdg.methods.baselines.irm import AnnealedPenalty
from fastdg.methods.objective import Samples


class VREx(AnnealedPenalty):
    class Keys:
        lam: float = at_least(0, default=10.0)
        anneal: int = at_least(0, default=500)

    needs = Needs(domains=2, sampling="by_domain")

    def penalty(self, logits: Tensor, batch: Samples) -> Tensor:
        return batch.by_domain(batch.task.loss(logits, batch.labels, "none")).mean(dim=1).var(correction=0)
