"""A .npy file of more rows than are wanted in memory. Its header has their number, so they wait in another file."""

import io
from collections.abc import Iterator
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

PART = 2**20  # bytes


class ArrayFile:
    def __init__(self, width: int) -> None:
        self._width, self._rows, self._waiting = width, 0, TemporaryFile()  # noqa: SIM115 (`close` does that)

    def add(self, rows: NDArray[np.float32]) -> None:
        self._waiting.write(rows.astype("<f4").tobytes())
        self._rows += len(rows)

    def parts(self) -> Iterator[bytes]:
        described = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._width)}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), described)
        yield header.getvalue()
        self._waiting.seek(0)
        yield from iter(lambda: self._waiting.read(PART), b"")

    def close(self) -> None:
        self._waiting.close()
