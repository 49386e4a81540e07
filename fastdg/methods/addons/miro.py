"""MIRO (Cha et al., ECCV 2022): keep the features near those of the pretrained backbone, at several depths.

loss = CE + λ · Σ_taps ½ · mean((z − z₀)² / v + log v),        v = softplus(b) + 1e-5

z₀ is the pretrained backbone's feature. b is learned for each channel, so the term can be negative.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least
from fastdg.methods.addon import Addon, Tensors
from fastdg.models.classifier import Classifier
from fastdg.models.stages import find_stages
from fastdg.models.transforms.cutting import Layer, find_layer

EPSILON = 1e-5
FIRST_VARIANCE = 0.1
STEMS = ("maxpool", "patch_embed", "stem")


class MIRO(Addon):
    class Keys:
        enabled: bool = False
        lam: float = at_least(0, default=0.1)

    needs = Needs(
        also={"a backbone that trains, and model.tune=head freezes all of it": lambda run: run.model.tune != "head"}
    )
    presets = {"miro": {"miro.enabled": True}}
    order = 3
    rate_scale = 10

    def __init__(self, model: Classifier, hparams: Any) -> None:
        super().__init__(model, hparams)
        self.taps = find_taps(model)
        first_b = math.log(math.expm1(FIRST_VARIANCE - EPSILON))
        self.b = self.weights.b = nn.ParameterList(torch.full((tap.channels,), first_b) for tap in self.taps)

    def loss(self, tapped: Tensors, pretrained: Tensors) -> Tensor:
        terms = []
        for tap, b in zip(self.taps, self.b, strict=True):
            difference = (tapped[tap.name].float() - pretrained[tap.name].float()).movedim(tap.channel_dim, -1)
            v = F.softplus(b) + EPSILON
            terms.append((difference.square() / v + v.log()).mean() / 2)
        return torch.stack(terms).sum().mul(self.hparams.lam)


def find_taps(model: Classifier) -> list[Layer]:
    """After the stem and each quarter of the backbone. Where all below a tap is frozen, it has nothing to hold."""
    stages = find_stages(model, "MIRO")
    stem = [name for name in STEMS if name in stages.order][:1]
    taps = dict.fromkeys([*stem, *model.quarters, stages.ends[-1]])
    return [find_layer(model, name, "MIRO's layer") for name in taps if name in stages.trained]
