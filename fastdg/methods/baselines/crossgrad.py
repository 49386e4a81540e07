"""CrossGrad (Shankar et al., ICLR 2018): each of two classifiers trains on images that are moved to confuse the other.

x_d = x + ε · clip(∇ₓ CE(D(x), d)),       F steps on  (1 − α) · CE(F(x), y) + α · CE(F(x_d), y)
x_y = x + ε · clip(∇ₓ CE(F(x), y)),       D steps on  (1 − α) · CE(D(x), d) + α · CE(D(x_y), d)
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fastdg.config.fields import Needs, at_least, between
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step

CLIP = 0.1  # as in Dassl


class CrossGrad(Algorithm):
    class Keys:
        eps: float = at_least(0, default=1.0)
        alpha: float = between(0, 1, default=0.5)

    needs = Needs(domains=2, sampling="every_source")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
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
            return step.images + slope.clamp(-CLIP, CLIP).mul(self.hparams.eps)

        x_d, x_y, alpha = moved_by(domain_loss), moved_by(label_loss), self.hparams.alpha
        risk = (1 - alpha) * step.risk(step.images) + alpha * step.risk(x_d)
        step.descend(risk)
        domain = (1 - alpha) * domain_loss(step.images) + alpha * domain_loss(x_y)
        step.descend(domain, "domain")
        return {"risk": risk, "domain": domain}
