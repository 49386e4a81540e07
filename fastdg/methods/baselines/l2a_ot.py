"""L2A-OT (Zhou, Yang, Hospedales and Xiang, ECCV 2020): generate new domains that are far from the sources.

G redraws source s as a new domain, S + s. With W the Sinkhorn distance between the critic's features:

G steps on   cycle · |G(x̃, s) − x| + label · CE(Ŷ(x̃), y) − domain · [W(new, its source) + W(new, another new)]
F steps on   (1 − α) · CE(F(x), y) + α · CE(F(x̃), y)

The critic, a classifier of domains, and Ŷ are pretrained and frozen. The warm-up trains them, and Ŷ is F at its end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.config.fields import Needs, at_least, between, positive
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.generators import Translator
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step

BLUR, ITERATIONS = 0.1, 30  # of Sinkhorn's algorithm


class L2AOT(Algorithm):
    class Keys:
        domain: float = at_least(0, default=1.0)
        cycle: float = at_least(0, default=10.0)
        label: float = at_least(0, default=1.0)
        alpha: float = between(0, 1, default=0.5)
        width: int = between(1, 512, default=64)
        lr: float = positive(3e-4)
        warmup: int = at_least(1, default=500)

    needs = Needs(domains=2, sampling="every_source")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.generator = Translator(self.hparams.width, codes=2 * setup.domains)
        self.critic = setup.network(setup.domains)
        self.y_hat = setup.network(setup.classes).requires_grad_(False).eval()

    def optimizers(self) -> dict[str, OwnOptimizer]:
        adam = {"name": "adam", "lr": self.hparams.lr, "beta1": 0.5, "beta2": 0.999, "weight_decay": 0}
        return {"generator": self.optimizer_for(self.generator, **adam), "critic": self.optimizer_for(self.critic)}

    def phase_of(self, step: int) -> str:
        return "warm-up" if step < self.hparams.warmup else "its end" if step == self.hparams.warmup else "generating"

    def update(self, step: Step) -> Loss:
        x, batch, sources = step.images, step.batch, self.setup.domains
        self.critic.train(batch.phase != "generating")
        if self.critic.training:
            return self.pretrain(step)

        codes = torch.eye(2 * sources, device=x.device)
        x_tilde = step.run(self.generator, x, codes[sources + batch.domains])
        risk = (1 - self.hparams.alpha) * step.risk(x) + self.hparams.alpha * step.risk(x_tilde.detach())
        step.descend(risk)  # before G moves, so that SAM's second gradient is of the same x̃

        with torch.no_grad():
            old = batch.by_domain(step.features(x, self.critic))
        new = batch.by_domain(step.features(x_tilde, self.critic))
        a, b = torch.triu_indices(sources, sources, offset=1, device=x.device)
        terms = {
            "novelty": -self.hparams.domain * (sinkhorn(new, old).mean() + sinkhorn(new[a], new[b]).mean()),
            "cycle": self.hparams.cycle * F.l1_loss(step.run(self.generator, x_tilde, codes[batch.domains]), x),
            "label": self.hparams.label * batch.cross_entropy(step.run(self.y_hat, x_tilde)),
        }
        step.descend(torch.stack([*terms.values()]).sum(), "generator")
        return {"risk": risk} | terms

    def pretrain(self, step: Step) -> Loss:
        risk = step.risk(step.images)
        step.descend(risk)
        critic = F.cross_entropy(step.run(self.critic, step.images), step.batch.domains)
        step.descend(critic, "critic")
        if step.batch.phase == "its end":
            self.y_hat.load_state_dict(step.classifier.state_dict())
        return {"risk": risk, "critic": critic}


def sinkhorn(first: Tensor, second: Tensor) -> Tensor:
    """The cost of moving each set of features [P, N, F] onto its counterpart, by cosine distance."""
    cost = 1 - F.normalize(first, dim=2) @ F.normalize(second, dim=2).mT
    with torch.no_grad():  # the plan of the transport counts as a constant
        kernel = torch.exp(-cost / BLUR)
        u = torch.ones_like(kernel[:, :, :1])
        for _ in range(ITERATIONS):
            v = (kernel.mT @ u).reciprocal()
            u = (kernel @ v).reciprocal()
    return (u * kernel * v.mT * cost).sum(dim=(1, 2)) / first.shape[1]
