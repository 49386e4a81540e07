"""The rectangle that the network sees, and how a picture of another shape is brought into it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastdg.config.schema import Size, as_shape

Boxes = NDArray[np.integer[Any]]  # [B, 4]: left, top, width, height


@dataclass(frozen=True)
class Frame:
    height: int
    width: int
    fit: str = "squash"  # as data.fit

    @staticmethod
    def of(size: Size, fit: str = "squash") -> "Frame":
        return Frame(*as_shape(size), fit)

    @property
    def is_squashed_square(self) -> bool:
        """Then every picture gets the same size, however it is turned."""
        return self.fit == "squash" and self.height == self.width

    def shown(self, boxes: Boxes) -> Boxes:
        """The part of each box that is seen. `crop` keeps the middle, at the frame's own aspect."""
        if self.fit != "crop":
            return boxes
        sides = np.array([self.width, self.height])
        shapes = _whole(sides * (boxes[:, 2:] / sides).min(axis=1, keepdims=True))
        return np.concatenate([boxes[:, :2] + (boxes[:, 2:] - shapes) // 2, shapes], axis=1)

    def places(self, boxes: Boxes) -> Boxes:
        """Where in the frame each box goes. `pad` keeps its aspect, and leaves black on two sides."""
        sides = np.array([self.width, self.height])
        shapes: Boxes = np.tile(sides, (len(boxes), 1))
        if self.fit == "pad":
            shapes = _whole(boxes[:, 2:] * (sides / boxes[:, 2:]).min(axis=1, keepdims=True))
        return np.concatenate([(sides - shapes) // 2, shapes], axis=1)

    def picture(self, image: Image.Image, box: Boxes | None = None) -> Image.Image:
        """One box of an image in the frame, or the whole image as evaluation sees it."""
        boxes = self.shown(np.array([[0, 0, *image.size] if box is None else box]))
        (left, top, width, height), (x, y, *size) = boxes[0].tolist(), self.places(boxes)[0].tolist()
        resized = image.crop((left, top, left + width, top + height)).resize(size, Image.Resampling.BILINEAR)
        return resized.crop((-x, -y, self.width - x, self.height - y))  # Pillow gives black beyond the edges


def _whole(lengths: NDArray[np.floating[Any]]) -> Boxes:
    whole: Boxes = lengths.round().clip(min=1).astype(np.int64)
    return whole
