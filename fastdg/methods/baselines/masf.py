"""MASF (Dou et al., NeurIPS 2019): after an inner step, the classes should relate alike everywhere.

One source is held out, g is the gradient of the others' CE, and θ′ = θ − rate · clip(g). The classifier steps on g, and
again on the clipped gradient of L_global + weight · L_local at θ′. The metric network steps on L_local.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, positive
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.mmd import squared_distances
from fastdg.methods.objective import Loss, Samples, Setup
from fastdg.methods.step import Step

TEMPERATURE = 2
LEAK = 0.2


class MASF(Algorithm):
    class Keys:
        local: float = at_least(0, default=0.005)
        margin: float = at_least(0, default=10.0)
        inner_lr: float = at_least(0, default=1e-5)
        clip: float = positive(2.0)

    needs = Needs(domains=2, sampling="by_domain", one_label=True, sources_apart=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        layers = nn.Linear(setup.features, 1024), nn.LeakyReLU(LEAK), nn.Linear(1024, 256), nn.LeakyReLU(LEAK)
        self.metric = nn.Sequential(*layers)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        return {"meta": self.optimizer_for(self.setup.classifier), "metric": self.optimizer_for(self.metric)}

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        return {"order": rng.permutation(self.setup.domains)}

    def update(self, step: Step) -> Loss:
        held_out, others = step.batch.drawn["order"].tensor_split([1])
        risk = step.domain_risk(*others)
        g = step.gradient(risk)
        with step.inner_step(g.clipped(self.hparams.clip), rate=self.hparams.inner_lr):
            features = step.features(step.images)
            alignment = self.global_loss(step.head(features), step.batch, held_out)
            local = self.hparams.local * self.local_loss(self.metric(features), step.batch.labels)
            meta = step.gradient(alignment + local, "meta", "metric")
        step.apply(g + step.sfa_gradient())
        step.apply(meta.clipped(self.hparams.clip), "meta")
        step.apply(meta, "metric")
        return {"risk": risk, "global": alignment, "local": local}

    def global_loss(self, logits: Tensor, batch: Samples, held_out: Tensor) -> Tensor:
        """For each class, half the symmetric KL between the held-out source's soft labels and each other one's."""
        is_of_class = batch.by_domain(batch.labels[:, None] == torch.arange(logits.shape[1], device=logits.device))
        counts = is_of_class.sum(dim=1)  # [S, C]
        means = is_of_class.float().mT @ batch.by_domain(logits) / counts.clamp(min=1)[:, :, None]
        log_p = (means / TEMPERATURE).log_softmax(dim=2)
        divergence = ((log_p.exp() - log_p[held_out].exp()) * (log_p - log_p[held_out])).sum(dim=2) / 2
        return (divergence * (counts * counts[held_out] > 0)).mean(dim=1).sum() / (len(counts) - 1)

    def local_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The triplet loss. A pair's negative is the nearest one beyond its positive, or else the farthest of all."""
        distance = squared_distances(embeddings @ embeddings.T)
        is_negative = labels[:, None] != labels
        is_pair = (~is_negative & is_negative.any(dim=1, keepdim=True)).fill_diagonal_(False)
        ascending = distance.where(is_negative, torch.inf).sort(dim=1).values  # each anchor's negatives
        beyond = torch.searchsorted(ascending, distance, right=True)
        farthest = (is_negative.sum(dim=1, keepdim=True) - 1).clamp(min=0)
        negative = ascending.gather(1, beyond.minimum(farthest))
        return ((distance.add(self.hparams.margin) - negative).relu() * is_pair).sum() / is_pair.sum().clamp(min=1)
