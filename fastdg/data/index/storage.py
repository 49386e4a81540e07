"""The files of the caches: the index's, and that of features."""

import hashlib
import io
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastdg.common.atomic import write_atomically
from fastdg.common.errors import TrainingError
from fastdg.common.paths import cache_folder

log = logging.getLogger(__name__)

VERSION = 7  # raise it when the same data would be listed, read or matched otherwise
WORTH_CACHING = 1000  # files


def cache_path(what: str, root: Path, detail: object) -> Path:
    name = hashlib.sha256(os.fsencode(f"{root.resolve()} {detail}")).hexdigest()[:16]
    return cache_folder() / f"index-v{VERSION}" / f"{what}-{name}.npz"


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            names = arrays.files[:-1]
            return {name: arrays[name] for name in names} if list(arrays["names"]) == names else {}
    except Exception:  # absent, or damaged in any way: the zip has checksums
        return {}


def save_arrays(path: Path, **arrays: Any) -> bool:
    """Whether it could be written. Those that are None are left out."""
    arrays, content = {name: array for name, array in arrays.items() if array is not None}, io.BytesIO()
    np.savez(content, **arrays, names=list(arrays))
    try:
        write_atomically(path, content.getbuffer())
    except TrainingError:
        log.warning("cannot write %s, so the next start is as slow as this one. Set XDG_CACHE_HOME", path)
        return False
    return True


def look_up(path: Path, keys: NDArray[Any], dtype: DTypeLike) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The value that was remembered for each key, and the positions of the keys that have none."""
    stored = load_arrays(path)
    if not len(known := stored.get("keys", keys[:0])):
        return np.zeros(len(keys), dtype), np.arange(len(keys))
    order, found = keys.argsort(), np.empty(len(keys), np.int64)  # searching in order is several times as fast
    found[order] = known.searchsorted(keys[order]).clip(max=len(known) - 1)
    return stored["values"].take(found, axis=0), np.flatnonzero(known[found] != keys)


def remember(path: Path, keys: NDArray[Any], values: NDArray[Any], keep_others: bool) -> None:
    if keep_others and (stored := load_arrays(path)):
        keys, values = np.concatenate([keys, stored["keys"]]), np.concatenate([values, stored["values"]])
    distinct, rows = np.unique(keys, return_index=True)
    save_arrays(path, keys=distinct, values=values.take(rows, axis=0))
