"""Keeps decoded batches on the device, for images that are asked for again and again in the same way."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from fastdg.data.loader import Loader
from fastdg.data.plan import Request


class CachedLoader:
    """The first batches that fit in `budget` bytes stay. Evicting would not help: every pass reads all of them."""

    def __init__(self, loader: Loader, budget: float) -> None:
        self.loader, self.name, self.room = loader, loader.name, budget
        self._kept: dict[bytes, Tensor] = {}

    def load(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Tensor]]:
        missing: list[Request] = []
        for request in requests:
            if not missing and _key(request) in self._kept:
                yield request, self._kept[_key(request)]
            else:
                missing.append(request)
        for request, images in self.loader.load(missing) if missing else ():
            if images.nbytes <= self.room:
                self._kept[_key(request)] = images
            self.room -= images.nbytes
            yield request, images

    def close(self) -> None:
        self._kept.clear()


def _key(request: Request) -> bytes:
    return request.rows.tobytes() + request.boxes.tobytes()
