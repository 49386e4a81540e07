"""Images that lie inside a larger file cannot be read quickly one by one, so they are copied once into the cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from fastdg.common.cached_folders import cached_folder
from fastdg.common.paths import cache_folder

T = TypeVar("T")

ROWS_PER_FOLDER = 1000
COPIED = "rows.json"  # what is known of each row


def copied(layout: str, path: Path, column: str, copy: Callable[[Path], Iterable[T]]) -> list[T]:
    """What `copy` gave when it filled a folder from this version of the file."""
    status = path.stat()
    home = cache_folder() / layout / hashlib.sha256(os.fsencode(f"{path.resolve()} {column}")).hexdigest()[:16]

    def fill(folder: Path) -> None:
        for earlier in home.iterdir():  # the copies of other versions of the file
            if earlier.is_dir() and earlier != folder:
                shutil.rmtree(earlier, ignore_errors=True)
        (folder / COPIED).write_text(json.dumps(list(copy(folder))))

    return list(json.loads((cached_folder(home / f"{status.st_size}-{status.st_mtime_ns}", fill) / COPIED).read_text()))


def place_for(folder: Path, row: int, name: str) -> Path:
    """The original name comes first, so that the images sort as they did in their folders."""
    original = name.rpartition("/")[2].replace("\0", "")[:60]
    copy = folder / str(row // ROWS_PER_FOLDER) / f"{original}#{row:09}"
    copy.parent.mkdir(exist_ok=True)
    return copy
