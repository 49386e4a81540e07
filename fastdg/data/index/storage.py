"""The files of the index's caches."""

import hashlib
import io
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.common.atomic import write_atomically
from fastdg.common.errors import TrainingError
from fastdg.common.paths import cache_folder

log = logging.getLogger(__name__)

VERSION = 5  # raise it when the same data would be listed, read or matched otherwise
WORTH_CACHING = 1000  # files


def cache_path(what: str, root: Path, detail: object) -> Path:
    name = hashlib.sha256(os.fsencode(f"{root.resolve()} {detail}")).hexdigest()[:16]
    return cache_folder() / f"index-v{VERSION}" / f"{what}-{name}.npz"


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays) if list(arrays["names"]) == arrays.files[:-1] else {}
    except Exception:  # absent, or damaged in any way: the zip has checksums
        return {}


def save_arrays(path: Path, **arrays: Any) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays, names=list(arrays))
    try:
        write_atomically(path, content.getbuffer())
    except TrainingError:
        log.warning("cannot write %s, so the next start is as slow as this one. Set XDG_CACHE_HOME", path)
