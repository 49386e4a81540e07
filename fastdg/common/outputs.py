"""A file that a command writes where its user says. It replaces only what fastdg wrote and nobody has changed since."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fastdg.common import marks
from fastdg.common.atomic import open_atomically, write_atomically
from fastdg.common.errors import TrainingError, UserError
from fastdg.common.paths import cache_folder

CHANGED, FOREIGN = "has been changed since fastdg wrote it", "exists, and fastdg does not know it as its own"


@dataclass(frozen=True)
class OutputFile:
    """Make it before the slow work, since that refuses a file that must not be replaced. Writing looks again.

    A `kind` that has room for a mark gets one. Of any other, the cache has the checksum. If that is gone, the file is
    refused at the first byte in which it differs from the new one.
    """

    path: Path
    kind: str
    force: bool

    def __post_init__(self) -> None:
        with self._reading():
            folder = next(parent for parent in self._file.parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise UserError(f"cannot write {self.path}: {folder} is no folder that you may write to.")
        if self._objection() != FOREIGN or self.kind in marks.ROOM:
            self._check()

    def write(self, content: bytes) -> None:
        self.write_parts([marks.marked(content, self.kind) if self.kind in marks.ROOM else content])

    def write_parts(self, parts: Iterable[bytes]) -> None:
        """They are not all in memory at once, and get no mark."""
        digest, is_compared = hashlib.sha256(), self._objection() == FOREIGN
        with open_atomically(self._file, "wb") as file:
            for part in parts:
                if is_compared and not self._has(part, file.tell()):
                    self._check()
                file.write(part)
                digest.update(part)
            if not (is_compared and self._digest() == digest.hexdigest()):
                self._check()
            if self.kind not in marks.ROOM:
                self._remember(digest.hexdigest())

    def remove(self) -> None:
        self._check()
        with self._reading():
            self.path.unlink(missing_ok=True)

    def without_itself(self, inputs: Iterable[str]) -> list[str]:
        """A picture that is written among its images is not one of them the next time."""
        return [path for path in inputs if Path(path).name != self.path.name or Path(path).resolve() != self._file]

    @property
    def _file(self) -> Path:
        """A link stays a link."""
        return Path(os.path.realpath(self.path))

    @property
    def _record(self) -> Path:
        return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(self._file)).hexdigest()[:32]

    def _check(self) -> None:
        if objection := self._objection():
            raise UserError(f"{self.path} {objection}. Choose another name, or add --force to have it overwritten.")

    def _objection(self) -> str | None:
        with self._reading():
            if self.path.exists() and not self.path.is_file():
                raise UserError(f"{self.path} is {'a folder' if self.path.is_dir() else 'a device'}. Name a file.")
            if self.force or not self.path.exists() or not self.path.stat().st_size:
                return None
            if (is_unchanged := marks.is_unchanged(self.path)) is not None:
                return None if is_unchanged else CHANGED
        if not (digests := self._remembered()):
            return FOREIGN
        return None if self._digest() in digests else CHANGED

    def _has(self, part: bytes, at: int) -> bool:
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(at)
            return file.read(len(part)) == part
        return False

    def _digest(self) -> str:
        with self._reading(), suppress(FileNotFoundError), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return ""

    def _remembered(self) -> list[str]:
        with suppress(OSError, UnicodeError):
            if "".join(digests := self._record.read_text().split()).isalnum():
                return digests
        return []

    def _remember(self, digest: str) -> None:
        """Our earlier file's checksum stays, because a kill may yet leave that file in place."""
        earlier = {self._digest()} & set(self._remembered())
        with suppress(TrainingError):  # without a cache, the same content is still accepted
            write_atomically(self._record, " ".join([digest, *earlier]).encode())

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot use {self.path}: {error.strerror}.") from None
