"""For the checks at start-up, each of which compares a fast path with its reference."""

import math

import torch
from torch import Tensor

from fastdg.config.schema import Size, as_shape
from fastdg.runtime.memory import idle_blocks

VALUES_AT_ONCE = 2**16  # they stay in the processor's cache, where a whole batch in doubles takes a second


def agree(ours: Tensor, reference: Tensor, tolerance: float) -> bool:
    return distance(ours, reference) <= tolerance


def distance(ours: Tensor, reference: Tensor) -> float:
    """The difference as a fraction of the reference's norm. What is not finite must be so in both."""
    if ours.shape != reference.shape:
        return math.inf
    apart = whole = 0.0
    for parts in zip(*(each.detach().cpu().flatten().split(VALUES_AT_ONCE) for each in (ours, reference)), strict=True):
        found, expected = (part.double() for part in parts)
        if not math.isfinite(found.sum() + expected.sum()):
            finite = expected.isfinite()
            if not torch.equal(found.isfinite(), finite):
                return math.inf
            found, expected = found[finite], expected[finite]
        difference = found - expected
        apart, whole = apart + float(difference @ difference), whole + float(expected @ expected)
    return math.sqrt(apart / whole) if whole else math.inf if apart else 0.0


def spoil_free_memory(device: torch.device) -> None:
    """Fills torch's idle blocks with NaN, so that a kernel that reads its output before writing it shows.

    It takes them as they are. One large new block could never be given back, once a small tensor had settled in it.
    """
    filled = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in idle_blocks(device)]
    filled.clear()


def trial_images(count: int, size: Size, seed: int = 0) -> Tensor:
    """Blotches of colour with some grain, on the host. Pure noise would give every image the same features."""
    generator, shape = torch.Generator().manual_seed(seed), as_shape(size)
    colours = torch.rand(count, 1, 3, 5, 5, generator=generator)
    grain = torch.randint(32, (3, *shape), generator=generator, dtype=torch.uint8)
    blotches = (torch.nn.functional.interpolate(each, shape, mode="bilinear") for each in colours)
    return torch.cat([(224 * each).to(torch.uint8) + grain for each in blotches])
