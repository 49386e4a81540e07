"""The images that a sweep's worker has decoded for one run, and need not decode for the next.

They wait on the host. So each run finds the device as it would alone, and takes only its own sources there.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdg.common.kept import kept
from fastdg.data.loading.loader import Loader
from fastdg.runtime.memory import host_has_room

Pixels = NDArray[np.uint8]  # [H, W, 3]
Shelf = dict[str, tuple[object, Pixels]]  # by path, with what tells whether the file has changed


class KeptImages:
    def __init__(self, loader: Loader) -> None:
        self._loader, index = loader, loader.index
        key = index.root, index.reading, index.pixel_range
        self._shelf: Shelf = kept("decoded images", key, dict)
        self._is_worker = self._shelf is kept("decoded images", key, dict)
        self._has_room = False

    def look_for_room(self) -> None:
        """For the next few images."""
        self._has_room = self._is_worker and host_has_room()

    def pixels(self, row: int) -> Pixels:
        """Raises `Unreadable`. Such a file is tried again in every run, each of which has its own account of them."""
        if not (self._has_room or self._shelf):
            return np.array(self._loader.open_whole(row))
        index = self._loader.index
        path = index.path(row)
        version = _times(path), int(index.headers["content"][row])  # before reading, during which it may change
        if path in self._shelf and self._shelf[path][0] == version:
            return self._shelf[path][1]
        pixels = np.array(self._loader.open_whole(row))
        if self._has_room:
            self._shelf[path] = version, pixels
        return pixels


def _times(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return object()
    return status.st_mtime_ns, status.st_ctime_ns
