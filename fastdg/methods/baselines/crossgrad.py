"""CrossGrad (Shankar et al., ICLR 2018): each of two classifiers trains on images that are moved to confuse the other.

x_d = x + ε · clip(∇ₓ CE(D(x), d)),       F steps on  (1 − α) · CE(F(x), y) + α · CE(F(x_d), y)
x_y = x + ε · clip(∇ₓ CE(F(x), y)),       D steps on  (1 − α) · CE(D(x), d) + α · CE(D(x_y), d)
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.update import Step

CLIP = 0.1  # as in Dassl


class CrossGrad(Algorithm):
    def __init__(self, setup: Setup, eps: float, alpha: float) -> None:
        super().__init__(setup)
        setup.require("CrossGrad", domains=2)
        self.eps, self.alpha = eps, alpha
        self.domain_classifier = setup.network(setup.domains)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"domain": self.optimizer_for(self.domain_classifier)}

    def update(self, step: Step) -> Loss:
        def label_loss(images: Tensor) -> Tensor:
            return step.batch.cross_entropy(step.logits(images))

        def domain_loss(images: Tensor) -> Tensor:
            return F.cross_entropy(step.run(self.domain_classifier, images), step.batch.domains)

        def moved_by(loss: Callable[[Tensor], Tensor]) -> Tensor:
            x = step.images.detach().requires_grad_()
            slope = step.gradient(loss(x), x)[x].nan_to_num()  # fp16 may overflow
            return step.images + self.eps * slope.clamp(-CLIP, CLIP)

        x_d, x_y = moved_by(domain_loss), moved_by(label_loss)
        risk = (1 - self.alpha) * step.risk(step.images) + self.alpha * step.risk(x_d)
        step.descend(risk)
        domain = (1 - self.alpha) * domain_loss(step.images) + self.alpha * domain_loss(x_y)
        step.descend(domain, "domain")
        return {"risk": risk, "domain": domain}
