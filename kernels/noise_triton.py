"""`add_noise` in one pass over z. The backward pass draws α again from the seed, so no noise is ever stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import dense, laid_out
from .noise import Noise

ELEMENTS_PER_PROGRAM = 1024


@triton.jit
def _uniform(bits: tl.tensor) -> tl.tensor:
    """Strictly between -1 and 1, and symmetric."""
    return ((bits >> 9).to(tl.float32) + 0.5) * (2.0 / 8388608) - 1


@triton.jit
def _unit_noise(seed: tl.tensor, DISTRIBUTION: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's BLOCK draws, with mean 0 and variance 1. One Philox call serves four elements."""
    counter = tl.program_id(0).to(tl.int64) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    a, b, c, d = tl.randint4x(seed, counter)
    u, v = _uniform(tl.interleave(a, b)), _uniform(tl.interleave(c, d))
    if DISTRIBUTION == "normal":  # Box-Muller
        radius, angle = tl.sqrt(-2 * tl.log((u + 1) / 2)), 3.141592653589793 * v
        draws = tl.interleave(radius * tl.cos(angle), radius * tl.sin(angle))
    elif DISTRIBUTION == "uniform":
        draws = 1.7320508075688772 * tl.interleave(u, v)
    else:
        both = tl.interleave(u, v)
        draws = tl.where(both < 0, 0.7071067811865476, -0.7071067811865476) * tl.log(1 - tl.abs(both))
    return draws


@triton.jit(do_not_specialize=["samples"])
def noise_kernel(
    source: tl.tensor,
    result: tl.tensor,
    xi: tl.tensor,
    seed: tl.tensor,
    samples: tl.tensor,
    alpha_deviation: tl.tensor,
    beta_deviation: tl.tensor,
    PER_SAMPLE: tl.constexpr,  # the three sizes are constants because dividing by a variable is slow
    CHANNELS: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    XI: tl.constexpr,
    DISTRIBUTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offset < samples.to(tl.int64) * PER_SAMPLE
    value = tl.load(source + offset, mask=inside).to(tl.float32)
    if ALPHA:
        value *= 1 + alpha_deviation * _unit_noise(tl.load(seed), DISTRIBUTION, BLOCK)
    if BETA:
        value += beta_deviation * _unit_noise(tl.load(seed) + 1, DISTRIBUTION, BLOCK)
    if XI:
        value += tl.load(xi + offset // PER_SAMPLE * CHANNELS + offset // CHANNEL_STRIDE % CHANNELS, mask=inside)
    tl.store(result + offset, value.to(result.dtype.element_ty), mask=inside)


def _launch(source: Tensor, xi: Tensor | None, noise: Noise, channel_dim: int, seed: Tensor) -> Tensor:
    result = source.new_empty_strided(source.shape, source.stride())
    with torch.cuda.device_of(source):
        noise_kernel[(triton.cdiv(source.numel(), ELEMENTS_PER_PROGRAM),)](
            source,
            result,
            source if xi is None else xi.float().contiguous(),
            seed,
            len(source),
            float(noise.alpha_deviation),
            float(noise.beta_deviation),
            PER_SAMPLE=source[0].numel(),
            CHANNELS=source.shape[channel_dim],
            CHANNEL_STRIDE=max(1, source.stride(channel_dim)),
            ALPHA=noise.alpha_deviation != 0,
            BETA=noise.beta_deviation != 0,
            XI=xi is not None,
            DISTRIBUTION=noise.distribution,
            BLOCK=ELEMENTS_PER_PROGRAM,
        )
    return result


class _AddNoise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, xi: Tensor | None, noise: Noise, channel_dim: int, seed: Tensor) -> Tensor:
        z = dense(z)
        ctx.save_for_backward(seed)
        ctx.alpha, ctx.strides = Noise(noise.alpha_deviation, 0, noise.distribution), z.stride()
        return _launch(z, xi, noise, channel_dim, seed)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        # A draw belongs to a place in memory, so the gradient must be laid out as z was.
        return _launch(laid_out(gradient, ctx.strides), None, ctx.alpha, 1, *ctx.saved_tensors), None, None, None, None


def add_noise_triton(z: Tensor, xi: Tensor | None, noise: Noise, channel_dim: int, seed: Tensor) -> Tensor:
    """`seed` is int64 [1] on the device: reading it there keeps the host out of the step."""
    result: Tensor = _AddNoise.apply(z, xi, noise, channel_dim, seed)
    return result
