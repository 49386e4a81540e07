"""WiSE-FT (Wortsman et al., CVPR 2022): θ = (1 − α) · θ₀ + α · θ_trained, over every tensor.

The paper's θ₀ has CLIP's zero-shot head. Here it is the probe, or else the model at the end of the head's warm-up.
"""

from collections.abc import Mapping

import torch
from torch import Tensor


def blend(initial: Mapping[str, Tensor], trained: Mapping[str, Tensor], alpha: float) -> dict[str, Tensor]:
    return {
        name: torch.lerp(initial[name], value, alpha) if value.is_floating_point() else value
        for name, value in trained.items()
    }
