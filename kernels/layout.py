"""The kernels walk memory in order, so their tensors must be dense, sample after sample, and laid out alike."""

import torch
from torch import Tensor


def dense(batch: Tensor) -> Tensor:
    """`batch` itself if it is contiguous or channels-last, or else a contiguous copy."""
    return batch if batch.is_contiguous(memory_format=torch.channels_last) else batch.contiguous()


def laid_out(batch: Tensor, strides: tuple[int, ...]) -> Tensor:
    return batch if batch.stride() == strides else batch.new_empty_strided(batch.shape, strides).copy_(batch)
