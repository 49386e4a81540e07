"""Headers that have been read before, kept outside the data and found again by each file's stamp."""

import hashlib
import io
import logging
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdg.atomic import write_atomically
from fastdg.data.files import Files
from fastdg.data.headers import HEADER, NO_STAMP, Headers, read_headers
from fastdg.errors import TrainingError
from fastdg.paths import cache_folder

log = logging.getLogger(__name__)

VERSION = 1  # raise it when `read_header` would answer otherwise
WORTH_CACHING = 1000  # files


def cached_headers(
    root: Path, files: Files, stamps: NDArray[np.int64], plain: bool, whole: bool
) -> tuple[Headers, dict[int, str]]:
    """As `read_headers` for every row. Unless `files` are the `whole` data set, the others' headers stay cached."""
    name = hashlib.sha256(os.fsencode(f"{root.resolve()} {plain}")).hexdigest()[:16]
    path = cache_folder() / f"index-v{VERSION}" / f"{name}.npz"
    old_stamps, old_headers = _load(path)
    headers, unknown = np.zeros(len(files), HEADER), np.arange(len(files))
    if len(old_stamps):
        found = np.searchsorted(old_stamps, stamps).clip(max=len(old_stamps) - 1)
        headers, unknown = old_headers[found], np.flatnonzero(old_stamps[found] != stamps)
    headers[unknown], problems = read_headers(root, files, unknown, plain)

    if len(unknown) > len(problems) and len(files) >= WORTH_CACHING:
        good = stamps != NO_STAMP
        good[list(problems)] = False
        kept = slice(0) if whole else slice(None)
        distinct, rows = np.unique(np.concatenate([stamps[good], old_stamps[kept]]), return_index=True)
        _save(path, distinct, np.concatenate([headers[good], old_headers[kept]])[rows])
    return headers, problems


def _load(path: Path) -> tuple[NDArray[np.int64], Headers]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return arrays["stamps"], arrays["headers"]
    except Exception:  # absent or damaged, in any way: it is only a cache, and the zip has a checksum
        return np.zeros(0, np.int64), np.zeros(0, HEADER)


def _save(path: Path, stamps: NDArray[np.int64], headers: Headers) -> None:
    content = io.BytesIO()
    np.savez(content, stamps=stamps, headers=headers)
    try:
        write_atomically(path, content.getvalue())
    except TrainingError:
        log.warning("cannot write to %s, so every start reads the headers again. Set XDG_CACHE_HOME", path.parent)
