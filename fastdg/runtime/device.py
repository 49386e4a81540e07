"""Where and how a run computes: the device, its precision, compiling and CUDA graphs, with each `auto` decided."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from fastdg.common.errors import UserError
from fastdg.config.schema import TrainConfig
from fastdg.runtime.compiling import choose_compiling, compiled_or
from fastdg.runtime.driver import check_card, has_gpu
from fastdg.runtime.precision import DTYPES, choose_precision
from fastdg.runtime.ranks import ALONE, Ranks
from fastdg.runtime.ways import Ways

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    compiled: bool
    cuda_graphs: bool = False  # whether to try: `Trainer.graphs` holds what was captured
    ranks: Ranks = ALONE
    ways: Ways = field(default_factory=Ways, compare=False)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        # The cache would hand weights that were cast for scoring, without gradients, to the training pass.
        half = None if self.precision == "fp32" else self.dtype
        return torch.autocast(self.device.type, half, enabled=half is not None, cache_enabled=False)

    def compile(self, function: Callable[..., Any], way: str) -> Callable[..., Any]:
        """`way` names the compiled code, in messages and in `ways`."""
        return compiled_or(function, function, way, self.ways) if self.compiled else function

    def seed(self, number: int) -> None:
        """Quicker than `torch.manual_seed`, which also queues a call for every other kind of device."""
        torch.default_generator.manual_seed(number)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(number)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"


def choose_runtime(config: TrainConfig, ranks: Ranks = ALONE, began_in: str | None = None) -> Runtime:
    """`began_in` is a stored run's precision."""
    device = _choose_device(config.device, ranks)
    precision = choose_precision(config.precision, device, began_in)
    ranks = _connect(ranks, device, precision)
    ways = Ways()
    compiled = all(ranks.from_each(choose_compiling(config.compile, device, ways)))  # its checks need every rank
    if config.cuda_graphs is True and device.type != "cuda":
        log.warning("train.cuda_graphs needs a GPU, so it is off")
    return Runtime(device, precision, compiled, bool(config.cuda_graphs) and device.type == "cuda", ranks, ways)


def _choose_device(wanted: str, ranks: Ranks) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if not has_gpu():
        if wanted == "cuda":
            cure = "Check the driver, or set train.device=cpu"
            raise UserError(f"train.device=cuda, but torch finds no CUDA device. {cure}.")
        log.warning("torch finds no CUDA device, so this runs on the CPU")
        return torch.device("cpu")

    if ranks.count > 1:
        number = int(os.environ["LOCAL_RANK"])
        visible = torch.cuda.device_count()
        if number >= visible:
            raise UserError(f"this node has more processes than GPUs ({visible}). Use --nproc-per-node {visible}.")
        torch.cuda.set_device(number)
    torch.backends.cudnn.benchmark = True  # shapes never change
    device = torch.device("cuda", torch.cuda.current_device())
    check_card(device)
    return device


def _connect(ranks: Ranks, device: torch.device, precision: str) -> Ranks:
    if ranks.count == 1:
        return ranks
    kinds = ranks.from_each(f"{precision} on {device.type}")
    if (ours := kinds[ranks.number]) != kinds[0]:
        raise UserError(f"this rank would run {ours}, and rank 0 {kinds[0]}. Set train.device and train.precision.")
    return replace(ranks, group=dist.new_group(backend="nccl" if device.type == "cuda" else "gloo"))
