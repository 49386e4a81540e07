"""MIRO (Cha et al., ECCV 2022): keep the features near those of the pretrained backbone, at several depths.

loss = CE + λ · Σ_taps ½ · mean((z − z₀)² / v + log v),        v = softplus(b) + 1e-5

z₀ is the pretrained backbone's feature. b is learned for each channel, so the term can be negative.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.models.classifier import Classifier
from fastdg.models.stages import find_stages
from fastdg.models.transforms.cutting import Layer, find_layer

EPSILON = 1e-5
FIRST_VARIANCE = 0.1
RATE_SCALE = 10  # of b's learning rate
STEMS = ("maxpool", "patch_embed", "stem")


class MIRO(nn.Module):
    def __init__(self, taps: Sequence[Layer], lam: float) -> None:
        super().__init__()
        self.lam, self.channel_dims = lam, {tap.name: tap.channel_dim for tap in taps}
        first_b = math.log(math.expm1(FIRST_VARIANCE - EPSILON))
        self.b = nn.ParameterList(torch.full((tap.channels,), first_b) for tap in taps)

    def forward(self, features: Mapping[str, Tensor], pretrained: Mapping[str, Tensor]) -> Tensor:
        """Both hold each tap's output, by its name."""
        terms = []
        for (name, channel_dim), b in zip(self.channel_dims.items(), self.b, strict=True):
            difference = (features[name].float() - pretrained[name].float()).movedim(channel_dim, -1)
            v = F.softplus(b) + EPSILON
            terms.append((difference.square() / v + v.log()).mean() / 2)
        return self.lam * torch.stack(terms).sum()


def find_taps(model: Classifier) -> list[Layer]:
    """After the stem and each quarter of the backbone. Where all below a tap is frozen, it has nothing to hold."""
    stages = find_stages(model, "MIRO")
    stem = [name for name in STEMS if name in stages.order][:1]
    taps = dict.fromkeys([*stem, *model.quarters, stages.ends[-1]])
    return [find_layer(model, name, "MIRO's layer") for name in taps if name in stages.trained]
