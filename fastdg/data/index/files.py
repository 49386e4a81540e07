"""Millions of paths in one buffer. As Python strings they would take three times the memory."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BLOCK = 4096  # paths


@dataclass(frozen=True)
class Files:
    """Paths that are relative to the data's root, or absolute."""

    buffer: NDArray[np.uint8]  # each path ends in a zero byte
    starts: NDArray[np.int64]  # [N + 1]

    @staticmethod
    def of(paths: Iterable[str]) -> "Files":
        paths, buffer, starts = iter(paths), bytearray(), [np.zeros(1, np.int64)]
        while block := os.fsencode("\0".join([*islice(paths, BLOCK), ""])):
            starts.append(len(buffer) + 1 + np.flatnonzero(np.frombuffer(block, np.uint8) == 0))
            buffer += block
        return Files(np.frombuffer(buffer, np.uint8), np.concatenate(starts))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> str:
        return self.between(row, row + 1)[0]

    def __iter__(self) -> Iterator[str]:
        return (path for at in range(0, len(self), BLOCK) for path in self.between(at, min(at + BLOCK, len(self))))

    def between(self, start: int, stop: int) -> list[str]:
        return os.fsdecode(self.buffer[self.starts[start] : self.starts[stop]].tobytes()).split("\0")[:-1]

    def path(self, root: Path, row: int) -> str:
        return os.path.join(root, self[row])  # noqa: PTH118 (a Path is slow to make)
