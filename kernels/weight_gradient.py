"""A convolution whose weight's gradient is a matrix product, for fp32 on a CPU that has only AVX2.

There, oneDNN works that gradient out at little more than half the rate of its forward pass. Arithmetic is so dear
there that a large 3 × 3 convolution is faster by Winograd's method.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import winograd

ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
PIXELS_AT_ONCE = 1024  # for each thread, so that their patches stay in the cache


def product_is_faster(conv: nn.Conv2d, x: Tensor) -> bool:
    if not (ONLY_AVX2 and x.is_cpu and x.dtype == torch.float32 and torch.is_grad_enabled()):
        return False
    if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling() or not torch.backends.mkldnn.enabled:
        return False
    plain_padding = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return plain_padding and conv.groups == 1 and conv.dilation == (1, 1)


def convolve(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, stride: Any, padding: Any) -> Tensor:
    """The weight is multiplied by `scale`, [outputs, 1, 1, 1], in each pass. Keeping the product would cost memory."""
    by_winograd = winograd.saves_time(weight, x.shape, stride, padding)
    y: Tensor = _Convolve.apply(x, weight, scale, bias, stride, padding, by_winograd)
    return y


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, *how: Any) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        ctx.stride, ctx.padding, ctx.by_winograd = how
        if ctx.by_winograd:
            return winograd.forward(x, winograd.transformed(weight * scale), bias)
        return F.conv2d(x, weight * scale, bias, ctx.stride, ctx.padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        gradient, of_input = gradient.contiguous(memory_format=torch.channels_last), None
        if ctx.by_winograd and not torch.is_grad_enabled():  # a second derivative cannot follow its writes in place
            of_input, of_scaled, of_bias = winograd.backward(gradient, x, winograd.transformed(weight * scale))
        else:
            of_scaled, of_bias = _of_parameters(gradient, x, weight.shape, ctx.stride, ctx.padding)
            if ctx.needs_input_grad[0]:
                how = ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1, (True, False, False)
                of_input, _, _ = torch.ops.aten.convolution_backward(gradient, x, weight * scale, None, *how)
        of_scale = (weight * of_scaled).sum(dim=(1, 2, 3), keepdim=True)
        return of_input, of_scaled * scale, of_scale, of_bias, None, None, None


def _of_parameters(gradient: Tensor, x: Tensor, shape: torch.Size, stride: Any, padding: Any) -> tuple[Tensor, Tensor]:
    """The results are small and the sums are long, so each thread takes its own images, a few at a time."""
    outputs, inputs, height, width = shape
    threads = torch.get_num_threads()
    if len(x) % threads:  # one product, which the library spreads over the threads itself
        threads = 1
    at_once = threads * math.ceil(PIXELS_AT_ONCE / gradient[0, 0].numel())
    sums, of_bias = x.new_zeros(threads, outputs, height * width * inputs), x.new_zeros(threads, outputs)
    for images, their_gradient in zip(x.split(at_once), gradient.split(at_once), strict=True):
        rows = their_gradient.permute(0, 2, 3, 1).reshape(threads, -1, outputs)
        patches = _patches(images, (height, width), stride, padding).reshape(threads, -1, height * width * inputs)
        sums.baddbmm_(rows.mT, patches)
        of_bias += rows.sum(dim=1)
    return sums.sum(dim=0).view(outputs, height, width, inputs).permute(0, 3, 1, 2), of_bias.sum(dim=0)


def _patches(x: Tensor, kernel: tuple[int, int], stride: Any, padding: Any) -> Tensor:
    """[N, H, W, kernel height, kernel width, channels], as a view."""
    if any(padding):
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    windows = x.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1])
    return windows.permute(0, 2, 3, 4, 5, 1)
