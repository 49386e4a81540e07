"""DDAIG (Zhou, Yang, Hospedales and Xiang, AAAI 2020): learn to change an image's domain and keep its class.

x̃ = x + λ · G(x)
G steps on   CE(F(x̃), y) − CE(D(x̃), d)
F steps on   (1 − α) · CE(F(x), y) + α · CE(F(x̃), y),    with x̃ from the new G
D steps on   CE(D(x), d)
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.config.fields import Needs, at_least, between
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.generators import Perturbation
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step


class DDAIG(Algorithm):
    class Keys:
        lam: float = at_least(0, default=0.3)
        alpha: float = between(0, 1, default=0.5)
        width: int = between(1, 1024, default=64)
        warmup: int = at_least(0, default=600)

    needs = Needs(domains=2, sampling="every_source")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.generator = Perturbation(self.hparams.width)
        self.domain_classifier = setup.network(setup.domains)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"generator": self.optimizer_for(self.generator), "domain": self.optimizer_for(self.domain_classifier)}

    def phase_of(self, step: int) -> bool:
        return bool(step > self.hparams.warmup)

    def update(self, step: Step) -> Loss:
        def perturbed() -> Tensor:
            return step.images + step.run(self.generator, step.images).mul(self.hparams.lam)

        def domain_loss(images: Tensor) -> Tensor:
            return F.cross_entropy(step.run(self.domain_classifier, images), step.batch.domains)

        x_tilde = perturbed()
        generator = step.batch.cross_entropy(step.logits(x_tilde)) - domain_loss(x_tilde)
        step.descend(generator, "generator")

        risk = step.risk(step.images)
        if step.batch.phase:
            with torch.no_grad():
                x_tilde = perturbed()
            risk = (1 - self.hparams.alpha) * risk + self.hparams.alpha * step.risk(x_tilde)
        step.descend(risk)

        domain = domain_loss(step.images)
        step.descend(domain, "domain")
        return {"risk": risk, "generator": generator, "domain": domain}
