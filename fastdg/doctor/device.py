"""The driver, and the device's arithmetic against the host's in double precision."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from fastdg.common.errors import first_line
from fastdg.common.processes import cores
from fastdg.doctor.findings import Finding, Status, Verdict, guarded
from fastdg.kernels.dispatch import TRITON_DEVICES
from fastdg.kernels.noise import check_noise
from fastdg.kernels.resize import check_resize
from fastdg.kernels.select import check_select
from fastdg.methods import dcaug, sfa
from fastdg.runtime.checks import distance
from fastdg.runtime.device import Runtime
from fastdg.runtime.driver import check_card, find_driver, has_gpu

ROUNDING = {"fp32": 5e-5, "fp16": 4e-3, "bf16": 3e-2}  # TF32 would be off by 3e-4
KERNELS: dict[str, Callable[[torch.device], None]] = {
    "select": lambda device: check_select(device, dcaug.choose, dcaug.Scores),
    "noise": lambda device: check_noise(device, sfa.add_noise),
    "resize": check_resize,
}


def check(runtime: Runtime, _folder: Path) -> Iterator[Finding]:
    yield guarded("driver", _driver)
    for precision in dict.fromkeys([runtime.precision, "fp32"]):
        yield guarded(f"precision, {precision}", _precision, Runtime(runtime.device, precision, False), runtime)
    yield guarded("attention", _attention, runtime)
    for name, kernel in KERNELS.items():
        yield guarded(f"kernel, {name}", _kernel, kernel, runtime.device)


def _driver() -> Verdict:
    host = f"{cores()} CPU cores with {torch.backends.cpu.get_cpu_capability()}"
    if not has_gpu():
        return "off", f"there is no NVIDIA card with a driver, so runs use {host}"
    check_card(torch.device("cuda"))
    card, driver = torch.cuda.get_device_properties(0), find_driver()
    supported = ".".join(map(str, driver.cuda)) if driver else "unknown"
    cards = f"{torch.cuda.device_count()} × {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB"
    return "ok", f"{cards}; CUDA {supported} in the driver and {torch.version.cuda} in torch; {host}"


def _precision(runtime: Runtime, usual: Runtime) -> Verdict:
    def layers(images: Tensor, kernel: Tensor, weight: Tensor) -> Tensor:
        features = F.conv2d(images.contiguous(memory_format=torch.channels_last), kernel / 24, padding=1)
        return F.linear(features.movedim(1, 3), weight / 8)

    error = _error(layers, layers, [(8, 64, 14, 14), (64, 64, 3, 3), (64, 64)], runtime)
    use = "runs use it" if runtime.precision == usual.precision else "it is there on request"
    return _judged(f"{use}; a convolution and a product are", error, runtime)


def _attention(runtime: Runtime) -> Verdict:
    def written_out(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(dim=-1) @ value

    shape = 4, 6, 197, 64  # as in a ViT-S
    example = torch.zeros(shape, dtype=runtime.dtype, device=runtime.device, requires_grad=True)
    backend = SDPBackend(torch._fused_sdp_choice(example, example, example)).name.lower().removesuffix("_attention")
    error = _error(F.scaled_dot_product_attention, written_out, [shape] * 3, runtime)
    return _judged(f"torch takes its {backend} kernel, which is", error, runtime)


def _kernel(kernel: Callable[[torch.device], None], device: torch.device) -> Verdict:
    if device.type not in TRITON_DEVICES:
        return "off", "PyTorch does its work on a CPU"
    try:
        kernel(device)
    except AssertionError:
        raise
    except Exception as error:  # Triton is missing, or the card is too old for it
        return "off", f"PyTorch does its work, since Triton cannot ({first_line(error)})"
    return "ok", "Triton gives PyTorch's values"


def _error(
    ours: Callable[..., Tensor], reference: Callable[..., Tensor], shapes: list[tuple[int, ...]], runtime: Runtime
) -> float:
    """The largest relative one, of the result and of each input's gradient."""
    generator = torch.Generator().manual_seed(0)
    exact = [torch.randn(shape, generator=generator).double().requires_grad_() for shape in shapes]
    given = [each.detach().float().to(runtime.device).requires_grad_() for each in exact]
    with runtime.autocast():
        found = ours(*given)
    expected = reference(*exact)
    gradient = torch.randn(expected.shape, generator=generator).double()
    pairs = zip(
        (found, *torch.autograd.grad(found, given, gradient.to(found))),
        (expected, *torch.autograd.grad(expected, exact, gradient)),
        strict=True,
    )
    return max(distance(*pair) for pair in pairs)


def _judged(beginning: str, error: float, runtime: Runtime) -> Verdict:
    status: Status = "ok" if error <= ROUNDING[runtime.precision] else "wrong"
    return status, f"{beginning} off by {error:.0e}, and may be by {ROUNDING[runtime.precision]:.0e}"
