"""The fused, quantised and reworked layers, against torch's plain ones."""

import pytest
import torch
import torch.nn.functional as F

from fastdg.kernels.convolution import Geometry, prepare_convolution
from fastdg.kernels.fp8 import fp8_linear, has_fp8
from fastdg.kernels.int8 import Quantization, prepare_int8, quantize
from fastdg.kernels.pooling import max_pool
from fastdg.kernels.weight_gradient import convolve
from tests.support.weights import relative_error

GEOMETRY = Geometry([2, 1], [1, 2], [1, 2], [3, 8, 9, 7])


def operands(device="cpu"):
    x, weight, bias = torch.randn(3, 8, 9, 7), 0.2 * torch.randn(16, 8, 3, 3), torch.randn(16)
    y = F.conv2d(x, weight, bias, *GEOMETRY[:3])
    return [tensor.to(device) for tensor in (x, weight, bias, torch.randn_like(y), y)]


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_a_fused_convolution(adds, relu, device):
    x, weight, bias, residual, y = operands(device)
    y = y + residual if adds else y
    ours = prepare_convolution(weight, bias, GEOMETRY, relu, torch.float32)(x, residual if adds else None)
    assert relative_error([ours], [y.relu() if relu else y]) < 1e-5


@pytest.mark.parametrize("residual_in", [None, "floats", "int8"])
@pytest.mark.parametrize("result_in", ["floats", "int8"])
@pytest.mark.parametrize("relu", [False, True])
def test_an_int8_convolution(residual_in, result_in, relu):
    def grid(tensor):
        return Quantization.covering(float(tensor.min()), float(tensor.max()))

    x, weight, bias, residual, y = operands()
    y = y + residual if residual_in else y
    y = y.relu() if relu else y
    residual = {None: None, "floats": residual, "int8": quantize(residual, grid(residual))}[residual_in]
    convolution = prepare_int8(weight, bias, GEOMETRY, relu, grid(x))
    ours = convolution(quantize(x, grid(x)), residual, grid(y) if result_in == "int8" else None)
    assert torch.is_tensor(ours) == (result_in == "floats" or residual_in == "floats")
    assert 0 < relative_error([ours if torch.is_tensor(ours) else ours.values()], [y]) < 0.03


def test_an_fp8_linear_layer_keeps_small_rows_beside_large_ones(device):
    if device.type == "cuda" and not has_fp8(device):
        pytest.skip("needs a GPU with fp8")
    x = torch.randn(2, 8, 32, device=device) * torch.logspace(-4, 3, 8, device=device)[:, None]
    weight, bias = torch.randn(48, 32, device=device), 1e-4 * torch.randn(48, device=device)
    ours, theirs = fp8_linear(x, weight, bias), F.linear(x, weight, bias)
    assert ((ours - theirs).norm(dim=2) / theirs.norm(dim=2)).max() < 0.08


@pytest.mark.parametrize("sizes", [(3, 2, 1), (2, 2, 0), (3, 1, 1)])
def test_max_pooling(sizes):
    x = torch.randn(2, 4, 9, 8) - 3
    assert torch.equal(max_pool(x, *sizes), F.max_pool2d(x, *sizes))
    codes = torch.randint(256, x.shape, dtype=torch.uint8)
    assert torch.equal(max_pool(codes, *sizes).float(), F.max_pool2d(codes.float(), *sizes))


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [((1, 1), (1, 1), (0, 0)), ((3, 5), (2, 1), (1, 2))])
def test_a_weights_gradient_as_a_product(kernel, stride, padding, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    given = [torch.randn(shape, requires_grad=True) for shape in ((10, 8, 25, 22), (6, 8, *kernel), (6, 1, 1, 1), (6,))]

    def plain(x, weight, scale, *others):
        return F.conv2d(x, weight * scale, *others)

    ours, theirs = (torch.autograd.grad(f(*given, stride, padding).sin().sum(), given) for f in (convolve, plain))
    assert all(relative_error([one], [other]) < 1e-4 for one, other in zip(ours, theirs, strict=True))
