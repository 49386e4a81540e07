"""Keeps decoded batches on the device, for images that are asked for again and again in the same way."""

from collections.abc import Iterable, Iterator

from fastdg.data.loader import Loaded, Loader
from fastdg.data.plan import Request


class CachedLoader:
    """The first batches that fit in `budget` bytes stay. Evicting would not help: every pass reads all of them."""

    def __init__(self, loader: Loader, budget: float) -> None:
        self.loader, self.room = loader, budget
        self._kept: dict[bytes, Loaded] = {}

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        missing: list[Request] = []
        for request in requests:
            if not missing and _key(request) in self._kept:
                yield self._kept[_key(request)]
            else:
                missing.append(request)
        for loaded in self.loader.load(missing) if missing else ():
            if loaded.images.nbytes <= self.room:
                self._kept[_key(loaded.request)] = loaded
            self.room -= loaded.images.nbytes
            yield loaded


def _key(request: Request) -> bytes:
    return request.rows.tobytes() + request.boxes.tobytes()
