"""What a loader does, and the choice between DALI's and torch's."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from fastdg.config.schema import DataConfig
from fastdg.data.index import Index
from fastdg.data.plan import Request
from fastdg.data.torch_loader import TorchLoader
from fastdg.errors import UserError, first_line

log = logging.getLogger(__name__)

MOST_THREADS = 16


class Loader(Protocol):
    name: str

    def load(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Tensor]]:
        """Each request with its crops, resized, as uint8 [B, 3, S, S] on the device. Works ahead of its reader."""

    def close(self) -> None: ...


def choose_backend(wanted: str) -> str:
    if wanted == "torch":
        return wanted
    try:
        import nvidia.dali  # noqa: F401
    except (ImportError, OSError) as error:
        build = "nvidia-dali-cuda120" if (torch.version.cuda or "").startswith("12") else "nvidia-dali-cuda130"
        problem = f"DALI cannot be imported ({first_line(error)}). On Linux, `pip install {build}` provides it"
        if wanted == "dali":
            raise UserError(f"{problem}; or set data.backend=torch.") from None
        log.warning("%s. Using the torch loader.", problem)
        return "torch"
    return "dali"


def make_loader(backend: str, index: Index, config: DataConfig, batch_size: int, device: torch.device) -> Loader:
    """`batch_size` is the most images that one request may hold."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = config.threads or max(1, min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MOST_THREADS))
    if backend == "torch":
        return TorchLoader(index, config.image_size, threads, device)
    from fastdg.data.dali_loader import DaliLoader

    return DaliLoader(index, config.image_size, batch_size, threads, device)
