"""Adam's learning rate for a pretrained backbone, by its family. docs/tuning.md says where each figure comes from."""

import re

from fastdg.config.schema import ModelConfig
from fastdg.models.backbones import has_pretrained_weights, published_as

# The first pattern that is found in a model's name holds. These rates are for training the whole backbone.
FAMILIES = {
    r"dinov[23]|clip|siglip|^eva": 1e-5,
    r"^(vit|deit|beit|swin|cait|xcit|pvt|twins|maxvit|flexivit|convnext)": 3e-5,
    r"\.(a[123]h?|b[12]k|c[12]h?|ra\d?)_": 2e-4,  # timm's own recipes leave large weights
}
OTHERS = 5e-5  # DomainBed's
FROM_RANDOM = 1e-3
LORA = 1e-3
PART = 3  # a part of the backbone bears this many times the whole one's rate
HEAD, SHARE = 2e-3, 0.1  # `custom`'s rate for its new head, and the most of that which a backbone gets
RUINOUS = 10  # times the suited rate


def suited_rate(model: ModelConfig) -> float:
    kind = model.tuning.kind
    if kind == "head" or not has_pretrained_weights(model):
        return FROM_RANDOM
    if kind == "lora":
        return LORA
    published = published_as(model)
    name = f"{model.name.partition('.')[0]}.{published.tag}" if published else model.name  # it may have no tag
    rate = next((rate for pattern, rate in FAMILIES.items() if re.search(pattern, name)), OTHERS)
    return rate if kind == "all" else round(PART * rate, 12)


def suited_scale(model: ModelConfig, lr: float) -> float:
    """optim.backbone_lr_scale=auto. A rate above the usual one is a wish for more, so the backbone's rises with it."""
    return round(min(SHARE, suited_rate(model) / min(lr, HEAD)), 12)
