"""mDSDI (Bui et al., NeurIPS 2021): one backbone for what the domains share, and one for what they do not.

With u the invariant features and v the specific ones:

1. everything steps on  CE(h(u, v), y) + CE(a(reversed u), d) + CE(b(v), d) + L_dis
2. v's backbone and h step again, on the mean over sources j of  g + g′,
   where g is the gradient on the other sources, and g′ is the gradient on j after an inner step on g.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.fields import Needs, one_of
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines.dann import perceptron
from fastdg.methods.gradient import Gradient
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step


class MDSDI(Algorithm):
    class Keys:
        disentangle: str = one_of("code", "paper")

    needs = Needs(
        domains=2,
        sampling="every_source",
        sources_apart=True,
        also={
            "model.backbones=2 and model.tune=all, since it trains two whole backbones": lambda run: (
                (run.model.backbones, run.model.tune) == (2, "all")
            )
        },
    )
    presets = {"mdsdi": {"model.backbones": 2}}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = setup.features // 2
        self.discriminator = perceptron([width, width, width, setup.domains])
        self.domain_head = nn.Linear(width, setup.domains)

    def optimizers(self) -> dict[str, OwnOptimizer]:
        classifier = self.setup.classifier
        return {"meta": self.optimizer_for(classifier.backbone.get_submodule("second"), classifier.head)}

    def update(self, step: Step) -> Loss:
        features, sfa = step.features_and_sfa(step.images)
        u, v = features.chunk(2, dim=1)
        terms = {
            "risk": step.batch.cross_entropy(step.head(features)) + sfa,
            "discriminator": F.cross_entropy(self.discriminator(_reverse_gradient(u)), step.batch.domains),
            "specific": F.cross_entropy(self.domain_head(v), step.batch.domains),
            "disentangle": self.disentangle_loss(u - u.mean(dim=0), v - v.mean(dim=0)),
        }
        step.descend(torch.stack([*terms.values()]).sum())

        sources, total = range(self.setup.domains), Gradient()
        for held_out in sources:
            g = step.gradient(step.domain_risk(*(source for source in sources if source != held_out)), "meta")
            with step.inner_step(g, "meta"):
                total = total + g + step.gradient(step.domain_risk(held_out), "meta")
        step.apply(total * (1 / len(sources)), "meta")
        return terms

    def disentangle_loss(self, u: Tensor, v: Tensor) -> Tensor:
        """From centred features. The authors' code squares each sample's outer product, and only then averages."""
        if self.hparams.disentangle == "code":
            return (u.square().mean(dim=1) * v.square().mean(dim=1)).mean()
        norm: Tensor = torch.linalg.matrix_norm(u.T @ v / len(u))
        return norm


def _reverse_gradient(features: Tensor) -> Tensor:
    return features.detach() - (features - features.detach())
