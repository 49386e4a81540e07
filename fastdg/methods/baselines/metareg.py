"""MetaReg (Balaji et al., NeurIPS 2018): learn a regulariser that carries a head across domains.

R(w) = Σ φ · |w|, on the head's weights.

During the warm-up, another network trains with one head for each source. For two sources a ≠ b, a's head takes a few
inner steps on CE + R, and φ steps on that head's CE on b, through them. Then the classifier trains on CE + R.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.update import Step


class MetaReg(Algorithm):
    def __init__(self, setup: Setup, warmup: int, inner_steps: int, inner_lr: float, lr: float) -> None:
        super().__init__(setup)
        setup.require("MetaReg", domains=2)
        self.warmup, self.inner_steps, self.inner_lr, self.lr = warmup, inner_steps, inner_lr, lr
        self.network = setup.network(setup.domains * setup.classes)  # the sources' heads, one after another
        self.phi = nn.Parameter(torch.zeros(setup.classes, setup.features))

    def optimizers(self) -> dict[str, OwnOptimizer]:
        phi = self.optimizer_for(self.phi, name="adam", lr=self.lr, weight_decay=0)
        return {"network": self.optimizer_for(self.network), "phi": phi}

    def update(self, step: Step) -> Loss:
        if step.batch.step <= self.warmup:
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

        def loss_on(source: int, head: list[Tensor]) -> Tensor:
            return batch.cross_entropy(F.linear(features[source].detach(), *head), batch.rows_of(source))

        a, b = batch.rng.choice(sources, size=2, replace=False)
        head = [tensor.detach()[a].requires_grad_() for tensor in (weights, biases)]
        for _ in range(self.inner_steps):
            slopes = torch.autograd.grad(loss_on(a, head) + self.regularizer(head[0]), head, create_graph=True)
            head = [tensor - self.inner_lr * slope for tensor, slope in zip(head, slopes, strict=True)]
        meta_test = loss_on(b, head)
        step.descend(meta_test, "phi")
        return {"risk": risk, "meta_test": meta_test}
