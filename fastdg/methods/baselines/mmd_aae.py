"""MMD-AAE (Li, Pan, Wang and Kot, CVPR 2018): classify an autoencoder's code, which is alike in every domain.

With h the code of the features z, and D a least-squares discriminator between codes and draws from a Laplace prior:

the model steps on   CE(classify(h), y) + λ₀ · (decode(h) − z)² + λ₁ · MMD²(the sources' h) + λ₂ · (D(h) − 1)²
D steps on           (D(prior) − 1)² + D(h)²
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import nn

from fastdg.config.fields import Needs, at_least, between, positive
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.dann import perceptron
from fastdg.methods.baselines.mmd import mean_discrepancy
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step

BANDWIDTHS = (1 / 2, 1 / 10, 1 / 20)  # 1 / 2σ, for σ = 1, 5 and 10


class MMDAAE(Algorithm):
    class Keys:
        width: int = between(1, 16384, default=2000)
        reconstruction: float = at_least(0, default=0.1)
        mmd: float = at_least(0, default=0.1)
        adversary: float = at_least(0, default=0.1)
        lr: float = positive(1e-4)

    needs = Needs(
        domains=2,
        sampling="by_domain",
        also={
            "probe.enabled=false, model.head=linear and no model.init, since it makes its own head": lambda run: (
                not run.starts_trained
            )
        },
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = self.hparams.width
        self.encode, self.decode = nn.Linear(setup.features, width), nn.Linear(width, setup.features)
        self.classify = nn.Linear(width, setup.classes)
        self.discriminator = perceptron([width, width, 1])

    def optimizers(self) -> dict[str, OwnOptimizer]:
        # On so wide an input, SGD at a classifier's rate diverges within ten steps.
        return {
            "discriminator": self.optimizer_for(self.discriminator, name="adam", lr=self.hparams.lr, weight_decay=0)
        }

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        return {"prior": rng.laplace(size=(self.setup.domains * self.setup.per_domain, self.hparams.width))}

    def update(self, step: Step) -> Loss:
        batch = step.batch
        z, sfa = step.features_and_sfa(step.images, head=lambda noisy: self.classify(self.encode(noisy)))
        h = self.encode(z)
        terms = {
            "risk": batch.cross_entropy(self.classify(h)) + sfa,
            "reconstruction": self.hparams.reconstruction * F.mse_loss(self.decode(h), z.detach()),
            "mmd": self.hparams.mmd * mean_discrepancy(h, batch, BANDWIDTHS) / len(BANDWIDTHS),
            "adversary": self.hparams.adversary * (self.discriminator(h) - 1).square().mean(),
        }
        step.descend(torch.stack([*terms.values()]).sum())

        prior = batch.drawn["prior"]
        discriminator = ((self.discriminator(prior) - 1).square() + self.discriminator(h.detach()).square()).mean()
        step.descend(discriminator, "discriminator")

        with torch.no_grad():  # two linear layers are one, so the saved model is an ordinary classifier
            step.head.weight.copy_(self.classify.weight @ self.encode.weight)
            step.head.bias.copy_(self.classify(self.encode.bias))
        return terms | {"discriminator": discriminator}
