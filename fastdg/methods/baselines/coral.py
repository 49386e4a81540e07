"""Deep CORAL (Sun and Saenko, ECCV workshops 2016): give the domains' features one mean and one covariance.

penalty = the mean over pairs of domains of  ‖μ_a − μ_b‖² / F + ‖C_a − C_b‖² / F²

The first term, and the second's scale, are DomainBed's.
"""

from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, one_of
from fastdg.methods.baselines.mmd import block_sums, mean_over_pairs
from fastdg.methods.objective import Loss, Objective, Samples, Setup


class CORAL(Objective):
    class Keys:
        gamma: float = at_least(0, default=1.0)
        follows: str = one_of("auto", "domainbed", "wilds")

    needs = Needs(domains=2, images_per_domain=2, sampling="by_domain")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._domains_apart = setup.config.follows_domainbed(self.hparams.follows)

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        grouped, width = batch.by_domain(features - features.mean(dim=0)), features.shape[1]
        means = grouped.mean(dim=1)
        centred = (grouped - means[:, None]).flatten(0, 1)
        # ⟨AᵀA, BᵀB⟩ = ‖ABᵀ‖², so no F × F matrix is needed.
        covariances = block_sums((centred @ centred.T).square(), batch) / (batch.per_domain - 1) ** 2
        penalty = mean_over_pairs(means @ means.T) / width + mean_over_pairs(covariances) / width**2
        return {"risk": self.risk(features, head, batch), "penalty": self.hparams.gamma * penalty}
