"""Keeps batches of images or features on the device, when they are asked for again and again in the same way."""

from collections.abc import Iterable, Iterator

import torch

from fastdg.data.loading.loader import Loaded, Source
from fastdg.data.loading.requests import Request

FRACTION_OF_FREE = 0.5  # the rest is for evaluation's own activations, and for the decoder's buffers to grow
ON_A_CPU = 1e9  # bytes. A scheduler's limit may be far below what looks free, and decoding is a small part there


class CachedLoader:
    """The first batches that fit in `budget` bytes stay. Evicting would not help: every pass reads all of them."""

    def __init__(self, loader: Source, budget: float | None) -> None:
        """With no budget, it is sized at the first `load`, when training has taken the memory that it needs."""
        self.loader, self.device, self.room = loader, loader.device, budget
        self._kept: dict[bytes, Loaded] = {}

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        if self.room is None:
            self.room = spare_memory(self.device)
        missing: list[Request] = []
        for request in requests:
            if not missing and _key(request) in self._kept:
                yield self._kept[_key(request)]
            else:
                missing.append(request)
        if not missing:
            return
        for loaded in self.loader.load(missing):
            if loaded.images.nbytes <= self.room:
                self._kept[_key(loaded.request)] = loaded
            self.room -= loaded.images.nbytes
            yield loaded


def spare_memory(device: torch.device) -> float:
    return FRACTION_OF_FREE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else ON_A_CPU


def _key(request: Request) -> bytes:
    return request.rows.tobytes() + request.boxes.tobytes()
