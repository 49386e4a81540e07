"""The single images in whatever a program holds them in. They are taken out only as they are asked for."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader

from fastdg.common.errors import UserError, listed
from fastdg.common.paths import user_path
from fastdg.data.in_memory.columns import is_pixels, item_of, roles_of
from fastdg.data.in_memory.images import PNG_COLOURS
from fastdg.data.layouts.walk import image_paths

log = logging.getLogger(__name__)

THINNEST = 8  # the aspect of grey images in a stack. Beyond it, they are more likely one image with many channels


def each_image(images: Any) -> Iterator[Any]:
    """A file is its path, as text. Whatever is no image is given too, and is refused when it is converted."""
    if hasattr(images, "__getitem__") and isinstance(images, Sized) and not isinstance(images, Iterable):  # a Dataset
        notes: set[str] = set()
        for row in range(len(images)):
            item = item_of(images, row, notes)
            yield from _within(item[0] if isinstance(item, tuple) else item)
        for note in notes:
            log.warning("%s", note)
    elif isinstance(images, DataLoader):
        for batch in images:
            yield from each_image(batch[0] if isinstance(batch, list) and not isinstance(batch[0], str) else batch)
    elif hasattr(images, "columns") or (isinstance(images, Mapping) and "bytes" not in images):
        yield from each_image(_images_of({name: images[name] for name in getattr(images, "columns", images)}))
    elif _is_stack_of_greys(images):
        yield from images
    elif isinstance(images, str | io.IOBase) or is_pixels(images) or not isinstance(images, Iterable):
        yield from _within(images)
    else:
        for item in images:
            yield from _within(item)


def _within(item: Any) -> Iterator[Any]:
    """It may be a folder, a batch, or an image with its label."""
    if isinstance(item, str | os.PathLike):
        is_folder = item and os.path.isdir(user_path(item))  # noqa: PTH112 (an empty cell is not this folder)
        yield from image_paths([user_path(item)]) if is_folder else [str(user_path(item))]
    elif isinstance(item, io.IOBase):
        yield item.read()
    elif isinstance(item, list):  # one image's rows would pass for many small images
        raise UserError("a list inside the list of images has no clear shape. Make an array of each image.")
    elif isinstance(item, Mapping) and "bytes" not in item:
        yield from _within(_images_of(item))
    elif isinstance(item, tuple) and item and _kind(item[0]) not in map(_kind, item[1:]):
        yield from _within(item[0])
    else:
        yield from item if getattr(item, "ndim", 0) == 4 else [item]


def _kind(value: Any) -> object:
    return type(value), getattr(value, "ndim", None)


def _is_stack_of_greys(images: Any) -> bool:
    shape: tuple[int, ...] = getattr(images, "shape", ())
    if len(shape) != 3 or shape[0] in PNG_COLOURS:
        return False
    return bool(shape[2] > max(PNG_COLOURS) and shape[1] < THINNEST * shape[2])


def _images_of(columns: Mapping[Any, Any]) -> Any:
    named = {str(name): column for name, column in columns.items()}
    try:
        return named[roles_of(named, {})["path"]]
    except UserError:
        raise UserError(f"no column of images was found among {listed([*named])}. Give that column alone.") from None
