"""SAM (Foret et al., ICLR 2021) and SAGM (Wang et al., CVPR 2023): step by the gradient at a nearby, worse point.

g = ∇L(θ),        g′ = ∇L(θ + (ρ / ‖g‖ − α) · g)

SAM has α = 0 and steps with g′. SAGM steps with ½(g + g′). Here g is the whole batch's, over all the processes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastdg.config.schema import SAMConfig

EPSILON = 1e-12


@contextmanager
def perturbed(parameters: Sequence[nn.Parameter], config: SAMConfig, loss_scale: Tensor) -> Iterator[None]:
    """Takes g from the parameters. The block computes g′, and afterwards they hold the gradient to step with.

    Gradients are `loss_scale` times their true size, before and after.
    """
    reached = [parameter for parameter in parameters if parameter.grad is not None]
    with torch.no_grad():
        theta: list[Tensor] = [parameter.detach() for parameter in reached]
        unperturbed = [value.clone() for value in theta]
        g = torch._foreach_div(_gradients(reached), loss_scale)
        norm = torch.nn.utils.get_total_norm(g)
        alpha = config.alpha if config.kind == "sagm" else 0.0
        torch._foreach_add_(theta, torch._foreach_mul(g, config.rho / (norm + EPSILON) - alpha))
    for parameter in reached:
        parameter.grad = None
    yield
    with torch.no_grad():
        torch._foreach_copy_(theta, unperturbed)
        if config.kind == "sagm":
            torch._foreach_lerp_(_gradients(reached), torch._foreach_mul(g, loss_scale), 0.5)


def _gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
