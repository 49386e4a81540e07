"""Sums gradients over the ranks, a bucket at a time, while the backward pass goes on.

DDP does the same, but times and rebuilds itself during its first steps, which a CUDA graph cannot hold. Here the
buckets and their order never change, so the first step after a resume also rounds as it would have without one.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdg.runtime.ranks import Ranks

SMALLEST_BUCKET = 2**18  # values. Below that, an exchange costs little more than its latency
ALIGNMENT = 4  # values, so that a fused optimiser reads 16 bytes at a time


def summed_gradients(loss: Tensor, wanted: Sequence[Tensor], ranks: Ranks) -> dict[Tensor, Tensor]:
    """For those tensors that the loss reaches, with what their `grad` held. They are in the forward pass's order."""
    buckets = halving(wanted[::-1]) if ranks.count > 1 else []
    awaited = [len(bucket) for bucket in buckets]
    found: dict[Tensor, Tensor] = {}
    sums: list[Any] = []

    def take(tensor: Tensor) -> None:
        if tensor.grad is not None:
            found[tensor], tensor.grad = tensor.grad, None

    def arrived(bucket: int, tensor: Tensor) -> None:
        take(tensor)
        awaited[bucket] -= 1
        while len(sums) < len(buckets) and not awaited[len(sums)]:  # in one order on every rank
            sums.append(_start_sum(found, buckets[len(sums)], ranks))

    if all(tensor.is_leaf for tensor in wanted):
        with ExitStack() as hooks:
            for number, bucket in enumerate(buckets):
                for tensor in bucket:
                    hooks.enter_context(tensor.register_post_accumulate_grad_hook(partial(arrived, number)))
            torch.autograd.backward(loss, inputs=wanted)
        for tensor in wanted:
            take(tensor)
    else:  # `backward` would also free the graph that made such a tensor
        values = torch.autograd.grad(loss, wanted, allow_unused=True)
        found |= {tensor: each.contiguous() for tensor, each in zip(wanted, values, strict=True) if each is not None}
    sums += [_start_sum(found, bucket, ranks) for bucket in buckets[len(sums) :]]
    for running in filter(None, sums):
        running.wait()  # on a GPU it is the stream that waits, and not the host
    return {tensor: found[tensor] for tensor in wanted if tensor in found}


def _start_sum(found: dict[Tensor, Tensor], bucket: list[Tensor], ranks: Ranks) -> Any:
    """Moves the bucket's gradients into one buffer."""
    own = {tensor: found[tensor] for tensor in bucket if tensor in found}
    if not own:
        return None
    sizes = [-(-tensor.numel() // ALIGNMENT) * ALIGNMENT for tensor in own]
    flat = bucket[0].new_zeros(sum(sizes))
    for (tensor, gradient), place in zip(own.items(), flat.split(sizes), strict=True):
        found[tensor] = place.as_strided(gradient.shape, gradient.stride())
    torch._foreach_copy_([found[tensor] for tensor in own], [*own.values()])
    return dist.all_reduce(flat, group=ranks.group, async_op=True)


def halving(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Each bucket holds half of what is left. The last is small, since nothing remains to hide its exchange behind."""
    buckets: list[list[Tensor]] = []
    left, room = sum(tensor.numel() for tensor in tensors), 0
    for tensor in tensors:
        if room <= 0:
            buckets.append([])
            room = max(left // 2, SMALLEST_BUCKET)
        buckets[-1].append(tensor)
        left, room = left - tensor.numel(), room - tensor.numel()
    return buckets
