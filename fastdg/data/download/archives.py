"""Reads the plain files of zip and tar archives."""

import gzip
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fastdg.common.errors import UserError, first_line
from fastdg.common.tracking import tracked

Members = Iterator[tuple[str, bytes | None]]  # each one's name and content. A link or a device has none

READ_ERRORS = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError)


class DamagedArchive(UserError):
    def __init__(self, archive: Path, why: str) -> None:
        super().__init__(f"{archive} is not a whole zip or tar archive: {why}. Fetch it again.")
        self.archive = archive


def files_in(archive: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    """None of the paths leads out of the folder that it is joined to."""
    with archive.open("rb") as file, tracked(f"unpacking {archive.name}", archive.stat().st_size, "bytes") as advance:
        done, mark = 0, file.peek(2)[:2]
        try:
            for name, content in _zipped(file) if mark == b"PK" else _tarred(file, is_gzip=mark == b"\x1f\x8b"):
                path = PurePosixPath(name.replace("\\", "/"))
                if content is None or path.is_absolute() or ".." in path.parts or ":" in str(path).partition("/")[0]:
                    raise UserError(f"{archive} holds {name}, a link or a path out of its folder. It is not used.")
                yield path, content
                advance(file.tell() - done)
                done = file.tell()
        except READ_ERRORS as error:
            raise DamagedArchive(archive, first_line(error)) from None


def _zipped(file: IO[bytes]) -> Members:
    with zipfile.ZipFile(file) as archive:
        for info in (info for info in archive.infolist() if not info.is_dir()):
            yield info.filename, None if stat.S_ISLNK(info.external_attr >> 16) else archive.read(info.filename)


def _tarred(file: IO[bytes], is_gzip: bool) -> Members:
    stream: Any = gzip.open(file) if is_gzip else file  # noqa: SIM115 (closing `file` is enough)
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        for info in (info for info in archive if not info.isdir()):
            yield info.name, member.read() if info.isfile() and (member := archive.extractfile(info)) else None
    while stream.read(2**20):  # gzip checks its sum at the very end, which tarfile does not reach
        pass
