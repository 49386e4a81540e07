"""SagNet (Nam, Lee, Park, Yoon and Yoo, CVPR 2021): classify by content, and leave nothing of the class in the style.

content:    the head classifies z under a blend of its own style and another sample's           equations 3 to 6
style:      a second head classifies another sample's content under z's style                   equations 7 and 8
adversary:  the backbone makes that head's prediction uniform                                   equation 9

As in DomainBed, z is the pooled feature, and its style is its mean and variance. Each of the three has a pass and an
optimiser step of its own, so the backbone steps twice.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step

EPSILON = 1e-5


class SagNet(Algorithm):
    class Keys:
        lam: float = at_least(0, default=0.1)

    needs = Needs(one_label=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.style_head = nn.Linear(setup.features, setup.classes)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"style": self.optimizer_for(self.style_head)}

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        count = self.setup.domains * self.setup.per_domain
        return {"others": np.stack([rng.permutation(count) for _ in range(3)]), "alpha": rng.random((count, 1))}

    def update(self, step: Step) -> Loss:
        batch, others = step.batch, step.batch.drawn["others"]
        features, sfa = step.features_and_sfa()
        risk = batch.cross_entropy(step.head(restyled(features, others[0], batch.drawn["alpha"]))) + sfa
        step.descend(risk)

        with torch.no_grad():
            features = step.features(step.images)
        style = batch.cross_entropy(self.style_head(with_other_content(features, others[1])))
        step.descend(style, "style")

        guesses = self.style_head(with_other_content(step.features(step.images), others[2]))
        adversary = -self.hparams.lam * guesses.log_softmax(dim=1).mean()
        step.descend_again(adversary)
        return {"risk": risk, "style": style, "adversary": adversary}


def restyled(features: Tensor, other: Tensor, alpha: Tensor) -> Tensor:
    content, mean, variance = _parts(features)
    return content * (variance[other].lerp(variance, alpha) + EPSILON).sqrt() + mean[other].lerp(mean, alpha)


def with_other_content(features: Tensor, other: Tensor) -> Tensor:
    content, mean, variance = _parts(features)
    return content[other].detach() * (variance + EPSILON).sqrt() + mean


def _parts(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(features, dim=1, keepdim=True)
    return (features - mean) / (variance + EPSILON).sqrt(), mean, variance
