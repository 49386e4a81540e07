"""With channels last, torch's CPU group norm is several times slower if a group of 16-bit values fills no vector.

Such a norm is quicker with channels first, even counting the two copies.
"""

import torch
from torch import Tensor, nn

VECTOR = 16  # channels


def reorder_narrow_groups(model: nn.Module) -> None:
    for norm in model.modules():
        if isinstance(norm, nn.GroupNorm) and norm.num_channels < VECTOR * norm.num_groups:
            norm.register_forward_pre_hook(_channels_first)
            norm.register_forward_hook(_channels_last)


def _is_slow(values: Tensor) -> bool:
    return values.ndim == 4 and values.element_size() == 2


def _channels_first(_norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous() if _is_slow(inputs[0]) else inputs[0]


def _channels_last(_norm: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output.contiguous(memory_format=torch.channels_last) if _is_slow(output) else output
