"""Sums a model's gradients over the ranks, a bucket at a time, while the backward pass goes on.

DDP does the same, but times and rebuilds itself during its first steps, which a CUDA graph cannot hold. Here the
buckets and their order never change, so the first step after a resume also rounds as it would have without one.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastdg.runtime.ranks import Ranks

SMALLEST_BUCKET = 2**18  # values. Below that, an exchange costs little more than its latency
ALIGNMENT = 4  # values, so that a fused optimiser reads 16 bytes at a time


class Bucket:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        self.places = {
            parameter: place.as_strided(parameter.shape, parameter.stride())
            for parameter, place in zip(parameters, self.flat.split(sizes), strict=True)
        }

    def start_sum(self, ranks: Ranks) -> Any:
        """A parameter that the step did not reach, on this rank or any other, keeps its `grad` of None."""
        gradients = {parameter: parameter.grad for parameter in self.places if parameter.grad is not None}
        if not gradients:
            return None
        torch._foreach_copy_([self.places[parameter] for parameter in gradients], list(gradients.values()))
        for parameter in gradients:
            parameter.grad = self.places[parameter]
        return dist.all_reduce(self.flat, group=ranks.group, async_op=True)


class GradientSum:
    def __init__(self, parameters: list[nn.Parameter], ranks: Ranks) -> None:
        """`parameters` are in the order of the forward pass."""
        self.ranks = ranks
        trained = [parameter for parameter in reversed(parameters) if parameter.requires_grad]
        self.buckets = [Bucket(group) for group in _halving(trained)] if ranks.count > 1 else []
        self._awaited: list[int] = []  # for each bucket, how many gradients are still to come
        self._sums: list[Any] = []
        for number, bucket in enumerate(self.buckets):
            for parameter in bucket.places:
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, number))

    def backward(self, loss: Tensor, last: bool) -> None:
        """Gradients add up on this rank until the step's `last` micro-batch."""
        self._awaited, self._sums = [len(bucket.places) for bucket in self.buckets if last], []
        loss.backward()
        self._awaited = [0] * len(self._awaited)
        self._start_sums()
        for running in filter(None, self._sums):
            running.wait()  # on a GPU it is the stream that waits, and not the host
        self._awaited, self._sums = [], []

    def _arrived(self, bucket: int, _parameter: Tensor) -> None:
        if self._awaited:
            self._awaited[bucket] -= 1
            self._start_sums()

    def _start_sums(self) -> None:
        """In one order on every rank, whichever bucket fills first."""
        for number in range(len(self._sums), len(self._awaited)):
            if self._awaited[number]:
                return
            self._sums.append(self.buckets[number].start_sum(self.ranks))


def _halving(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Each group holds half of what is left. The last is small, since nothing remains to hide its exchange behind."""
    groups: list[list[nn.Parameter]] = []
    left, room = sum(parameter.numel() for parameter in parameters), 0
    for parameter in parameters:
        if room <= 0:
            groups.append([])
            room = max(left // 2, SMALLEST_BUCKET)
        groups[-1].append(parameter)
        left, room = left - parameter.numel(), room - parameter.numel()
    return groups
