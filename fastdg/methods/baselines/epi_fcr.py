"""Epi-FCR (Li et al., ICCV 2019): train each half of a model with an ill-suited partner.

The model is features f and a head c. Each source s has its own network (fₛ, cₛ), and r is a random head. With i ≠ j:

1. each (fₛ, cₛ) steps on its own source
2. (f, c) steps on  Σₛ [CE(c(f(xₛ))) + λ_r · CE(r(f(xₛ)))] + λ_f · CE(cⱼ(f(xᵢ))) + λ_c · CE(c(fⱼ(xᵢ)))
"""

from typing import cast

import torch
from torch import nn

from fastdg.config.fields import Needs, at_least
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step
from fastdg.models.classifier import Classifier


class EpiFCR(Algorithm):
    class Keys:
        features: float = at_least(0, default=2.0)
        classifier: float = at_least(0, default=0.05)
        random: float = at_least(0, default=0.1)
        warmup: int = at_least(0, default=500)

    needs = Needs(domains=2, sampling="every_source", sources_apart=True, same_work=False)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.lam_f, self.lam_c, self.lam_r = self.hparams.features, self.hparams.classifier, self.hparams.random
        self.specialists = nn.ModuleList(setup.network(setup.classes) for _ in range(setup.domains))
        self.random_head = nn.Linear(setup.features, setup.classes).requires_grad_(False)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"specialists": self.optimizer_for(self.specialists)}

    def update(self, step: Step) -> Loss:
        batch, sources = step.batch, self.setup.domains
        rows = [batch.rows_of(source) for source in range(sources)]
        logits = [step.run(network, step.images[own]) for network, own in zip(self.specialists, rows, strict=True)]
        specialists = sources * batch.cross_entropy(torch.cat(logits))  # a sum over the sources, as all its losses are
        step.descend(specialists, "specialists")

        features, sfa = step.features_and_sfa(step.images)
        terms = {"risk": sources * (batch.cross_entropy(step.head(features)) + sfa)}
        if batch.step > self.hparams.warmup:
            i, j = batch.rng.choice(sources, size=2, replace=False)
            partner = cast(Classifier, self.specialists[j])
            with torch.no_grad():
                partners_features = step.features(step.images[rows[i]], partner)
            terms["features"] = self.lam_f * batch.cross_entropy(partner.head.linear()(features[rows[i]]), rows[i])
            terms["classifier"] = self.lam_c * batch.cross_entropy(step.head(partners_features), rows[i])
            terms["random"] = self.lam_r * sources * batch.cross_entropy(self.random_head(features))
        step.descend(torch.stack([*terms.values()]).sum())
        return terms | {"specialists": specialists}
