"""A convolution with its bias, a residual and a ReLU in one call of cuDNN or oneDNN. It has no gradient.

Apart, each of the three is another pass over the output.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHANNELS_LAST = torch.channels_last


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    input_shape: list[int]  # oneDNN lays the weight out for it


@dataclass(frozen=True)
class Convolution:
    """relu(conv(x) + bias + residual), in the weight's precision."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    relu: bool

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """The residual may be overwritten."""
        x = x.to(self.weight.dtype).contiguous(memory_format=CHANNELS_LAST)
        if residual is not None:
            residual = residual.to(x.dtype).contiguous(memory_format=CHANNELS_LAST)
        stride, padding, dilation, _ = self.geometry
        y: Tensor
        if self.weight.is_mkldnn:
            common = self.weight, self.bias, padding, stride, dilation, 1
            if residual is None:
                y = torch.ops.mkldnn._convolution_pointwise(x, *common, "relu" if self.relu else "none", [], "")
            else:
                relu = "relu" if self.relu else None
                y = torch.ops.mkldnn._convolution_pointwise_.binary(residual, x, *common, "add", 1.0, relu, [], "")
        elif x.is_cuda and self.relu:
            y = cudnn_convolution_relu(x, self.weight, self.bias, residual, stride, padding, dilation)
        else:
            y = F.conv2d(x, self.weight, self.bias, stride, padding, dilation)
            y = y if residual is None else y + residual
            y = y.relu() if self.relu else y
        return y


def prepare_convolution(
    weight: Tensor, bias: Tensor | None, geometry: Geometry, relu: bool, dtype: torch.dtype
) -> Convolution:
    weight = weight.to(dtype).contiguous(memory_format=CHANNELS_LAST)
    if weight.is_cpu:
        stride, padding, dilation, shape = geometry
        weight = torch.ops.mkldnn._reorder_convolution_weight(weight, padding, stride, dilation, 1, shape)
    return Convolution(weight, None if bias is None else bias.to(dtype), geometry, relu)


def can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda":
        return bool(torch.backends.cudnn.enabled)
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


# An operator of our own, because the compiler does not know the shapes that cuDNN's two give.
@torch.library.custom_op("fastdg::cudnn_convolution_relu", mutates_args=())
def cudnn_convolution_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    if residual is None:
        y = torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, 1)
    else:
        y = torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, stride, padding, dilation, 1)
    return y.contiguous(memory_format=CHANNELS_LAST)


@cudnn_convolution_relu.register_kernel("cpu")
def _in_three_passes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    """It gives the compiler the shapes, and lets a CPU check the code that calls the operator."""
    y = F.conv2d(x, weight, bias, stride, padding, dilation)
    return (y if residual is None else y + residual).relu().contiguous(memory_format=CHANNELS_LAST)


cudnn_convolution_relu.register_fake(_in_three_passes)
