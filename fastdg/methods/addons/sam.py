"""SAM (Foret et al., ICLR 2021) and SAGM (Wang et al., CVPR 2023): step by the gradient at a nearby, worse point.

g = ∇L(θ),        g′ = ∇L(θ + (ρ / ‖g‖ − α) · g)

SAM has α = 0 and steps with g′. SAGM steps with ½(g + g′). Here g is the whole batch's, over all the processes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdg.config.fields import at_least, one_of, only_with
from fastdg.methods.addon import Addon
from fastdg.methods.gradient import Gradient

EPSILON = 1e-12


class SAM(Addon):
    class Keys:
        kind: str = one_of("none", "sam", "sagm")
        rho: float = at_least(0, default=0.05)
        alpha: float = only_with("kind", "sagm", at_least(0, default=1e-3))

    presets = {"sam": {"sam.kind": "sam"}, "sagm": {"sam.kind": "sagm"}}
    order = 2

    def gradient(self, gradient: Gradient, again: Callable[[], Gradient], loss_scale: Tensor) -> Gradient:
        is_sagm, theta = self.hparams.kind == "sagm", [parameter.data for parameter in gradient]
        unperturbed = [value.clone() for value in theta]
        g = torch._foreach_div([*gradient.values()], loss_scale)
        alpha, norm = self.hparams.alpha if is_sagm else 0.0, torch.nn.utils.get_total_norm(g)
        torch._foreach_add_(theta, torch._foreach_mul(g, self.hparams.rho / (norm + EPSILON) - alpha))
        nearby = again()
        torch._foreach_copy_(theta, unperturbed)
        if is_sagm:
            torch._foreach_lerp_([nearby[parameter] for parameter in gradient], [*gradient.values()], 0.5)
        return nearby
