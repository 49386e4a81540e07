"""Images that lie inside a larger file cannot be read quickly one by one, so they are copied once into the cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from fastdg.common.paths import cache_folder

T = TypeVar("T")

ROWS_PER_FOLDER = 1000
COPIED = "rows.json"  # written last: what is known of each row


def copied(layout: str, path: Path, column: str, copy: Callable[[Path], Iterable[T]]) -> list[T]:
    """What `copy` gave when it filled a folder from this version of the file."""
    status = path.stat()
    home = cache_folder() / layout / hashlib.sha256(os.fsencode(f"{path.resolve()} {column}")).hexdigest()[:16]
    folder = home / f"{status.st_size}-{status.st_mtime_ns}"
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        if not (folder / COPIED).exists():
            shutil.rmtree(home, ignore_errors=True)  # an earlier version of the file, or half a copy
            folder.mkdir(parents=True)
            (folder / "partial").write_text(json.dumps(list(copy(folder))))
            (folder / "partial").replace(folder / COPIED)
        return list(json.loads((folder / COPIED).read_text()))


def place_for(folder: Path, row: int, name: str) -> Path:
    """The original name comes first, so that the images sort as they did in their folders."""
    original = name.rpartition("/")[2].replace("\0", "")[:60]
    copy = folder / str(row // ROWS_PER_FOLDER) / f"{original}#{row:09}"
    copy.parent.mkdir(exist_ok=True)
    return copy
