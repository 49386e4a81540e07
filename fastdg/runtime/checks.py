"""For the checks at start-up, each of which compares a fast path with its reference."""

import math

import torch
from torch import Tensor

from fastdg.config.schema import Size, as_shape
from fastdg.runtime.memory import idle_blocks


def agree(ours: Tensor, reference: Tensor, tolerance: float) -> bool:
    return distance(ours, reference) <= tolerance


def distance(ours: Tensor, reference: Tensor) -> float:
    """The difference as a fraction of the reference's norm. What is not finite must be so in both."""
    ours, reference = ours.detach().cpu().double(), reference.detach().cpu().double()
    finite = reference.isfinite()
    if ours.shape != reference.shape or not torch.equal(ours.isfinite(), finite):
        return math.inf
    difference = (ours - reference)[finite].norm()
    return float(difference / reference[finite].norm()) if difference else 0.0


def spoil_free_memory(device: torch.device) -> None:
    """Fills torch's idle blocks with NaN, so that a kernel that reads its output before writing it shows.

    It takes them as they are. One large new block could never be given back, once a small tensor had settled in it.
    """
    filled = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in idle_blocks(device)]
    filled.clear()


def trial_images(count: int, size: Size, seed: int = 0) -> Tensor:
    """Blotches of colour with some grain, on the host. Pure noise would give every image the same features."""
    generator, shape = torch.Generator().manual_seed(seed), as_shape(size)
    blotches = torch.nn.functional.interpolate(torch.rand(count, 3, 5, 5, generator=generator), shape, mode="bilinear")
    grain = torch.randint(32, (3, *shape), generator=generator, dtype=torch.uint8)
    return (224 * blotches).to(torch.uint8) + grain
