"""MetaReg (Balaji et al., NeurIPS 2018): learn a regulariser that carries a head across domains.

R(w) = Σ φ · |w|, on the head's weights.

During the warm-up, another network trains with one head for each source. For two sources a ≠ b, a's head takes a few
inner steps on CE + R, and φ steps on that head's CE on b, through them. Then the classifier trains on CE + R.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, between, positive
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step


class MetaReg(Algorithm):
    class Keys:
        warmup: int = at_least(1, default=500)
        inner_steps: int = between(1, 100, default=3)
        inner_lr: float = positive(1e-3)
        lr: float = positive(1e-5)

    needs = Needs(
        domains=2,
        sampling="every_source",
        also={
            "swad.enabled=false, since SWAD would take its warm-up for the valley": lambda run: not run.has("swad"),
            "a train.head_warmup of 0 or beyond its own warm-up, since both count from the first step": lambda run: (
                not 0 < run.train.head_warmup <= run.method_warmup
            ),
        },
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = setup.network(setup.domains * setup.classes)  # the sources' heads, one after another
        self.phi = nn.Parameter(torch.zeros(setup.classes, setup.features))

    def optimizers(self) -> dict[str, OwnOptimizer]:
        phi = self.optimizer_for(self.phi, name="adam", lr=self.hparams.lr, weight_decay=0)
        return {"network": self.optimizer_for(self.network), "phi": phi}

    def phase_of(self, step: int) -> bool:
        return bool(step > self.hparams.warmup)

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        return {"pair": rng.choice(self.setup.domains, size=2, replace=False)}

    def update(self, step: Step) -> Loss:
        if not step.batch.phase:
            return self.learn_regularizer(step)
        terms = {"risk": step.risk(step.images), "regularizer": self.regularizer(step.head.weight)}
        step.descend(terms["risk"] + terms["regularizer"])
        return terms

    def regularizer(self, weight: Tensor) -> Tensor:
        return (self.phi * weight.abs()).sum()

    def learn_regularizer(self, step: Step) -> Loss:
        batch, sources = step.batch, self.setup.domains
        weights, biases = (tensor.unflatten(0, (sources, -1)) for tensor in self.network.head.parameters())
        features = batch.by_domain(step.features(step.images, self.network))
        risk = batch.cross_entropy((features @ weights.mT + biases[:, None]).flatten(0, 1))
        step.descend(risk, "network")

        def loss_on(source: Tensor, head: list[Tensor]) -> Tensor:
            return batch.cross_entropy(F.linear(features.detach()[source][0], *head), batch.rows_of(source))

        a, b = batch.drawn["pair"][:, None]  # an index without a dimension would be read from the device
        head = [tensor.detach()[a][0].requires_grad_() for tensor in (weights, biases)]
        for _ in range(self.hparams.inner_steps):
            slopes = torch.autograd.grad(loss_on(a, head) + self.regularizer(head[0]), head, create_graph=True)
            head = [tensor - self.hparams.inner_lr * slope for tensor, slope in zip(head, slopes, strict=True)]
        meta_test = loss_on(b, head)
        step.descend(meta_test, "phi")
        return {"risk": risk, "meta_test": meta_test}
