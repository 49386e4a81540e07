"""Writes a file so that it is there whole or not at all, even after a power cut."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fastdg.common.errors import TrainingError

WAITS = (0.01, 0.1, 0.5, 2)  # seconds


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with open_atomically(path, "wb") as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """As `Path.open`, but the file replaces `path` only when the block ends without an error."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # two jobs may write one cache
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open(mode, **options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # Windows and some file systems cannot do this
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # the rename must be on disk before a caller deletes an older file
        finally:
            os.close(folder)


def _replace(partial: Path, path: Path) -> None:
    for seconds in WAITS:
        with suppress(PermissionError):  # Windows refuses while a sweep or a virus scanner is reading the file
            partial.replace(path)
            return
        time.sleep(seconds)
    partial.replace(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"cannot write {path}: {error.strerror}. Mend that, and run the command again.") from None
