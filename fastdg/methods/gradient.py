"""A gradient as a value, which a method can add to another, scale and clip before an optimiser takes it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Gradient(dict[Tensor, Tensor]):
    """For each tensor that a loss depends on, the loss's gradient. Two can be added, and one multiplied by a number."""

    def __add__(self, other: "Gradient") -> "Gradient":
        both = [tensor for tensor in self if tensor in other]
        sums = torch._foreach_add([self[tensor] for tensor in both], [other[tensor] for tensor in both]) if both else []
        return Gradient({**self, **other, **dict(zip(both, sums, strict=True))})

    def __mul__(self, factor: float | Tensor) -> "Gradient":
        return Gradient(zip(self, torch._foreach_mul([*self.values()], factor) if self else [], strict=True))

    def clipped(self, norm: float) -> "Gradient":
        """Each tensor's gradient is shortened to that norm, if it is longer."""
        return Gradient({tensor: value * (norm / value.norm().clamp(min=norm)) for tensor, value in self.items()})

    @contextmanager
    def as_grads(self) -> Iterator[None]:
        """Inside the block, each tensor has its gradient as its `grad`, for an optimiser."""
        for tensor, value in self.items():
            # A fused optimiser walks through a parameter and its gradient in the order of their memory.
            is_alike = all(
                a == b or size == 1 for a, b, size in zip(value.stride(), tensor.stride(), tensor.shape, strict=True)
            )
            tensor.grad = value if is_alike else torch.empty_like(tensor).copy_(value)
        yield
        for tensor in self:
            tensor.grad = None
