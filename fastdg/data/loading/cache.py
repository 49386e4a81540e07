"""Keeps batches of images or features on the device, when they are asked for again and again in the same way."""

from collections.abc import Iterable, Iterator

from fastdg.data.loading.loader import Loaded, Source
from fastdg.data.loading.requests import Request
from fastdg.runtime.memory import spare_memory

SHARE = 1 / 2  # of the free memory. The rest is for evaluation's own activations, and for the decoder's buffers


class CachedLoader:
    """The first batches that fit in `budget` bytes stay. Evicting would not help: every pass reads all of them."""

    def __init__(self, loader: Source, budget: float | None, for_step: int = 0) -> None:
        """With no budget, it is sized at the first `load`, and leaves `for_step` bytes for a training step."""
        self.loader, self.device, self.room, self._for_step = loader, loader.device, budget, for_step
        self._kept: dict[bytes, Loaded] = {}

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        if self.room is None:
            self.room = spare_memory(self.device, SHARE, self._for_step)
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


def _key(request: Request) -> bytes:
    return request.rows.tobytes() + request.boxes.tobytes()
