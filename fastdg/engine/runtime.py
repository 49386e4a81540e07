"""Where and how a run computes: device, precision and compilation, with each `auto` decided."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastdg.config.schema import TrainConfig
from fastdg.errors import UserError, first_line

log = logging.getLogger(__name__)

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    compiled: bool

    def autocast(self) -> torch.autocast:
        # The cache would hand weights that were cast for scoring, without gradients, to the training pass.
        return torch.autocast(self.device.type, HALF.get(self.precision), self.precision in HALF, cache_enabled=False)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False) if self.compiled else function

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"


def choose_runtime(config: TrainConfig) -> Runtime:
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    if config.device == "cuda" and not on_gpu:
        raise UserError("train.device=cuda, but torch finds no CUDA device. Check the driver, or set train.device=cpu.")
    if config.device == "auto" and not on_gpu:
        log.warning("torch finds no CUDA device, so this runs on the CPU")

    device, precision = torch.device("cpu"), "fp32"
    if on_gpu:
        device = torch.device("cuda", torch.cuda.current_device())
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        torch.backends.cudnn.benchmark = True  # shapes never change
    compiled = on_gpu if config.compile == "auto" else bool(config.compile)
    if compiled and (problem := _compile_problem(device)):
        if config.compile is True:
            raise UserError(f"torch.compile does not work here ({problem}). Set train.compile=false.")
        log.warning("torch.compile does not work here (%s), so the step is not compiled", problem)
        compiled = False
    return Runtime(device, precision if config.precision == "auto" else config.precision, compiled)


def _compile_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception as error:  # no C compiler, no Triton, or a card too old for it
        return first_line(error)
    return None
