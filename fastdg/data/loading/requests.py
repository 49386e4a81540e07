"""Which images a batch holds and where they are cropped, decided on the host so that every loader agrees."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdg.data.index import Index, Ints

BLANK = str(Path(__file__).with_name("blank.png"))  # for where there has to be a file


@dataclass(frozen=True)
class Request:
    rows: Ints  # [B], of the index
    boxes: Ints  # [B, 4]: left, top, width, height

    def __getitem__(self, samples: slice) -> "Request":
        return Request(self.rows[samples], self.boxes[samples])


class DecodeTask(NamedTuple):
    """The part of a request that a fast decoder takes."""

    paths: list[str]
    boxes: Ints  # in the images as they are stored, before any EXIF turn
    places: Ints  # where on the canvas each crop goes, resized. The rest is black
    canvas: tuple[int, int]  # height and width


class CannotStart(Exception):
    """A fast decoder does not work on this machine, whichever files it is given."""


def evaluation_requests(index: Index, rows: Ints, batch_size: int) -> Iterator[Request]:
    for start in range(0, len(rows), batch_size):
        part = rows[start : start + batch_size]
        yield Request(part, whole_boxes(index.size[part]))


def whole_boxes(sizes: Ints) -> Ints:
    return np.concatenate([np.zeros_like(sizes), sizes], axis=1)
