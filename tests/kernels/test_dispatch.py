import pytest
import torch

from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.noise import Noise, add_noise, check_noise
from fastdg.kernels.select import check_select, select


@pytest.mark.parametrize("check", [check_select, check_noise])
def test_sound_kernels_pass_their_check_in_any_mode(check, device, use_kernels):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert use_triton(check, device)
    assert torch.equal(state, torch.get_rng_state())


def test_a_wrong_select_kernel_is_replaced_with_a_warning(device, use_kernels, monkeypatch, caplog):
    from fastdg.kernels import select_triton

    kernel = select_triton.select_triton
    monkeypatch.setattr(select_triton, "select_triton", lambda weak, wider, *rest: kernel(wider, weak, *rest))
    tie = torch.zeros(2, 1, 2, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    images, _, _ = select(torch.zeros(1, 1, device=device), torch.ones(1, 1, device=device), tie, tie, 0.5, True)
    assert images.item() == 1 and "check_select failed" in caplog.text


def test_a_backward_pass_with_other_noise_is_replaced_with_a_warning(device, use_kernels, monkeypatch, caplog):
    from fastdg.kernels import noise_triton

    monkeypatch.setattr(noise_triton, "laid_out", lambda gradient, strides: gradient.contiguous())
    z = torch.ones(2, 3, 4, 4, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    alpha = add_noise(z, None, Noise(1, 0), 1)
    torch.testing.assert_close(torch.autograd.grad(alpha.sum(), z)[0], alpha)
    assert "check_noise failed" in caplog.text
