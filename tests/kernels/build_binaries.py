"""Compiles each kernel for real GPUs, with the arguments that its wrapper passes. Run by test_binaries.py."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from fastdg.kernels import noise_triton, resize_triton, select_triton
from fastdg.kernels.noise import DISTRIBUTIONS, Noise


class Compiling:
    """Stands in for a kernel's launch."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.build

    def build(self, *arguments, **constants):
        named = dict(zip(self.kernel.arg_names, arguments, strict=False))
        ones = [name for name, value in named.items() if type(value) is int and value == 1]
        constants |= {name: 1 for name in ones if name not in self.kernel.do_not_specialize}  # as a launch does
        signature = {
            name: "constexpr" if name in constants else mangle_type(named[name]) for name in self.kernel.arg_names
        }
        binary = triton.compile(ASTSource(self.kernel, signature, constants), GPUTarget("cuda", int(sys.argv[1]), 32))
        assert f"sm_{sys.argv[1]}" in binary.asm["ptx"] and binary.asm["cubin"]
        print(self.kernel.__name__)


select_triton.select_kernel = Compiling(select_triton.select_kernel)
noise_triton.noise_kernel = Compiling(noise_triton.noise_kernel)
resize_triton.resize_kernel = Compiling(resize_triton.resize_kernel)

for batch, pixels, logits in [
    (96, torch.uint8, torch.float32),
    (1, torch.float32, torch.bfloat16),
]:
    images, labels = torch.zeros(batch, 3, 224, 224, dtype=pixels), torch.zeros(batch, dtype=torch.int64)
    student, teacher = ((torch.zeros(2, batch, classes, dtype=logits), labels) for classes in (5, 345))
    select_triton.select_triton(images, images, student, teacher, 0.5)

for dtype, distribution in zip((torch.bfloat16, torch.float16, torch.float32), DISTRIBUTIONS, strict=True):
    z = torch.zeros(2, 1024, 14, 14, dtype=dtype).contiguous(memory_format=torch.channels_last).requires_grad_()
    noise_triton.add_noise_triton(
        z, torch.zeros(2, 1024), Noise(1, 1, distribution), 1, torch.tensor([0])
    ).sum().backward()

resize_triton.resize_crops_triton(
    [torch.zeros(3, 300, 400, dtype=torch.uint8)], [(5, 5, 250, 250)], [(0, 20, 224, 160)], (200, 224)
)
