"""Winograd's convolution against the direct sum in double precision."""

import pytest
import torch
import torch.nn.functional as F

from fastdg.kernels import weight_gradient, winograd
from tests.support.weights import relative_error


@pytest.fixture
def convolve(monkeypatch):
    monkeypatch.setattr(winograd, "saves_time", lambda *_: True)
    return lambda x, weight, bias: weight_gradient.convolve(
        x, weight / 2, torch.full((7, 1, 1, 1), 2.0), bias, (1, 1), (1, 1)
    )


def arguments(count, height, width, inputs=5, outputs=7):
    values = torch.randn(count, inputs, height, width), torch.randn(outputs, inputs, 3, 3), torch.randn(outputs)
    return [each.requires_grad_() for each in values], [each.detach().double().requires_grad_() for each in values]


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 4, 8), (2, 7, 7), (5, 14, 9), (3, 38, 45)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_values_and_gradients(shape, layout, convolve):
    ours, exact = arguments(*shape)
    y = convolve(ours[0].contiguous(memory_format=layout), *ours[1:])
    expected, gradient = F.conv2d(*exact, padding=1), torch.randn_like(y)
    found = y, *torch.autograd.grad(y, ours, gradient)
    for pair in zip(found, (expected, *torch.autograd.grad(expected, exact, gradient.double())), strict=True):
        assert relative_error(*zip(pair)) < 3e-6


def test_second_derivatives(convolve):
    def of_penalty(convolve, values):
        gradients = torch.autograd.grad(convolve(*values).sin().sum(), values, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), values)

    ours, exact = arguments(2, 6, 9)
    expected = of_penalty(lambda *values: F.conv2d(*values, padding=1), exact)
    assert relative_error(of_penalty(convolve, ours), expected) < 1e-4


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "applies"), [(3, 1, 1, True), (3, 2, 1, False), (3, 1, 0, False), (1, 1, 1, False)]
)
def test_it_is_taken_only_where_it_applies(kernel, stride, padding, applies):
    weight = torch.empty(64, 64, kernel, kernel)
    assert winograd.saves_time(weight, (8, 64, 28, 28), (stride, stride), (padding, padding)) == applies
