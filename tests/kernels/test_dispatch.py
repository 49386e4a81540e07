import pytest
import torch

import fastdg
from fastdg.methods import dcaug, sfa

pytestmark = pytest.mark.slow


def select_a_tie(device):
    tie, labels = torch.zeros(2, 1, 2, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    weak = torch.zeros(1, 1, device=device)
    return fastdg.select_views(weak, weak + 1, tie, tie, labels, 0.5)[0].item()


@pytest.mark.parametrize("method", [dcaug, sfa])
def test_sound_kernels_pass_their_check_in_any_mode(method, device, use_kernels):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert method.uses_kernel(device)
    assert torch.equal(state, torch.get_rng_state())


def test_a_wrong_select_kernel_is_replaced_with_a_warning(device, use_kernels, monkeypatch, caplog):
    from fastdg.kernels import select_triton

    kernel = select_triton.select_triton
    monkeypatch.setattr(select_triton, "select_triton", lambda weak, wider, *rest: kernel(wider, weak, *rest))
    assert select_a_tie(device) == 1 and "check_select failed" in caplog.text


def test_a_backward_pass_with_other_noise_is_replaced_with_a_warning(device, use_kernels, monkeypatch, caplog):
    from fastdg.kernels import noise_triton

    monkeypatch.setattr(noise_triton, "laid_out", lambda gradient, strides: gradient.contiguous())
    z = torch.ones(2, 3, 4, 4, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    alpha = fastdg.SFA(3, 2, sigma_beta=0, adaptive=False)(z, torch.zeros(2, device=device))
    torch.testing.assert_close(torch.autograd.grad(alpha.sum(), z)[0], alpha)
    assert "check_noise failed" in caplog.text


def test_the_kernel_gives_way_to_an_edited_tie_rule(device, use_kernels, monkeypatch, caplog):
    def choose(weak, wider, student, teacher, lam, own_reward=None):
        rewards = dcaug.reward(student, teacher, lam)
        return dcaug.of_chosen_view(rewards[1] > rewards[0], wider, weak), rewards[1] > rewards[0], rewards

    monkeypatch.setattr(dcaug, "choose", choose)
    assert select_a_tie(device) == 0 and "check_select failed" in caplog.text


def test_the_kernel_gives_way_to_edited_noise(device, use_kernels, monkeypatch, caplog):
    monkeypatch.setattr(sfa, "unit_noise", lambda like, _: torch.ones_like(like))
    z = torch.ones(2, 3, device=device)
    assert (fastdg.SFA(3, 2, adaptive=False)(z, torch.zeros(2, device=device)) == 3).all()
    assert "check_noise failed" in caplog.text
