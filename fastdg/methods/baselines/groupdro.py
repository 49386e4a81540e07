"""Group DRO (Sagawa, Koh, Hashimoto and Liang, ICLR 2020), algorithm 1: weigh most the domain that has done worst.

q_d ← q_d · exp(η · risk_d), normalised;        loss = Σ q_d · risk_d / D

The division by the number of domains is DomainBed's, at 7df6f06. The paper and WILDS do not have it.
"""

import torch
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, one_of
from fastdg.methods.objective import Loss, Objective, Samples, Setup


class GroupDRO(Objective):
    class Keys:
        eta: float = at_least(0, default=0.01)
        follows: str = one_of("auto", "domainbed", "wilds")

    needs = Needs(domains=2, sampling="every_source")
    log_q: Tensor  # a logarithm, since a weight that underflowed to zero could never rise again

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("log_q", torch.zeros(setup.domains))
        self._domains_apart = setup.config.follows_domainbed(self.hparams.follows)
        self.divisor = setup.domains if self._domains_apart else 1

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        risks = batch.by_domain(batch.task.loss(head(features), batch.labels, "none")).mean(dim=1)
        self.log_q.copy_((self.log_q + self.hparams.eta * risks.detach()).log_softmax(dim=0))
        return self.log_q.exp() @ risks / self.divisor
