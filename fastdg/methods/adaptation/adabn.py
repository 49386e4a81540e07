"""AdaBN (Li et al., 2016): batch norm takes the new domain's statistics.

statistics = N / (N + n) · the sources' + n / (N + n) · those of the n new images       Schneider et al., NeurIPS 2020
"""

import math

import torch

from fastdg.methods.adaptation import Batches
from fastdg.models.classifier import Classifier

SOURCE_IMAGES = 16  # N


@torch.no_grad()
def adabn(model: Classifier, batches: Batches, share: float = 1) -> None:
    """Of that share of the layers, from the input on."""
    norms = model.batch_norms()
    norms = norms[: math.ceil(share * len(norms))]
    statistics = [value for norm in norms for value in (norm.running_mean, norm.running_var) if value is not None]
    of_sources = [value.clone() for value in statistics]
    seen = 0
    for images in batches():
        seen += len(images)
        for norm in norms:
            norm.training, norm.momentum = True, len(images) / seen  # a running mean, in which each image counts once
        model.features(images)
    for value, old in zip(statistics, of_sources, strict=True):
        value.lerp_(old, SOURCE_IMAGES / (SOURCE_IMAGES + seen))
    model.eval()
