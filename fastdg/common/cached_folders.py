"""A folder in the cache that is made once, and made again if any of its files has been changed or lost."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from fastdg.common.atomic import write_atomically, writing


def cached_folder(folder: Path, fill: Callable[[Path], object]) -> Path:
    """The seal is written last, so a folder that was left half full is made again too."""
    seal = folder.with_name(f"{folder.name}.seal")
    if _is_sealed(folder, seal):  # the usual case needs no lock, so the cache may be read-only
        return folder
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{folder}.lock").acquire()
    with lock:
        if not _is_sealed(folder, seal):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            write_atomically(seal, _state(folder))
    return folder


def _is_sealed(folder: Path, seal: Path) -> bool:
    with suppress(OSError):
        return seal.read_bytes() == _state(folder)
    return False


def _state(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        state = _state(Path(entry)) if entry.is_dir() else (entry.stat().st_size, entry.stat().st_mtime_ns)
        digest.update(ascii([entry.name, state]).encode())
    return digest.hexdigest().encode()
