"""WiSE-FT (Wortsman et al., CVPR 2022): θ = (1 − α) · θ₀ + α · θ_trained, over every tensor.

The paper's θ₀ has the zero-shot head of model.head=text. It may also be a probe, or the end of the head's warm-up.
"""

import torch

from fastdg.config.fields import Needs, between
from fastdg.methods.addon import Addon, Final, Tensors


class WiSE(Addon):
    class Keys:
        enabled: bool = False
        alpha: float = between(0, 1, default=0.5)

    needs = Needs(
        also={
            "probe.enabled=true, model.init, model.head=text or a train.head_warmup, as its first head is random": (
                lambda run: run.starts_trained or run.train.head_warmup
            )
        }
    )
    order = 4  # it blends whatever model the others have left

    def final(self, selected: Tensors, initial: Tensors | None) -> Final | None:
        return Final(blend(initial, selected, self.hparams.alpha)) if initial else None


def blend(initial: Tensors, trained: Tensors, alpha: float) -> Tensors:
    return {
        name: torch.lerp(initial[name], value, alpha) if value.is_floating_point() else value
        for name, value in trained.items()
    }
