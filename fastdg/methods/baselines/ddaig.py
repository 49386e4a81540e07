"""DDAIG (Zhou, Yang, Hospedales and Xiang, AAAI 2020): learn to change an image's domain and keep its class.

x̃ = x + λ · G(x)
G steps on   CE(F(x̃), y) − CE(D(x̃), d)
F steps on   (1 − α) · CE(F(x), y) + α · CE(F(x̃), y),    with x̃ from the new G
D steps on   CE(D(x), d)
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.generators import Perturbation
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.update import Step


class DDAIG(Algorithm):
    def __init__(self, setup: Setup, lam: float, alpha: float, width: int, warmup: int) -> None:
        super().__init__(setup)
        setup.require("DDAIG", domains=2)
        self.lam, self.alpha, self.warmup = lam, alpha, warmup
        self.generator = Perturbation(width)
        self.domain_classifier = setup.network(setup.domains)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"generator": self.optimizer_for(self.generator), "domain": self.optimizer_for(self.domain_classifier)}

    def update(self, step: Step) -> Loss:
        def perturbed() -> Tensor:
            return step.images + self.lam * step.run(self.generator, step.images)

        def domain_loss(images: Tensor) -> Tensor:
            return F.cross_entropy(step.run(self.domain_classifier, images), step.batch.domains)

        x_tilde = perturbed()
        generator = step.batch.cross_entropy(step.logits(x_tilde)) - domain_loss(x_tilde)
        step.descend(generator, "generator")

        risk = step.risk(step.images)
        if step.batch.step > self.warmup:
            with torch.no_grad():
                x_tilde = perturbed()
            risk = (1 - self.alpha) * risk + self.alpha * step.risk(x_tilde)
        step.descend(risk)

        domain = domain_loss(step.images)
        step.descend(domain, "domain")
        return {"risk": risk, "generator": generator, "domain": domain}
