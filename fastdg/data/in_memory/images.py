"""PIL images, arrays and tensors become PNG files, so that they are read exactly as any other file is."""

import hashlib
import io
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastdg.common.atomic import writing
from fastdg.common.errors import UserError
from fastdg.common.paths import user_path
from fastdg.common.tracking import tracked
from fastdg.data.depth import is_deep_grey
from fastdg.data.images import EXIF_ORIENTATION, Unreadable, open_image, orientation_of, reading

PNG_COLOURS = {1: 0, 3: 2, 4: 6}  # the format's number for grey, RGB and RGBA, by the number of channels
DEEP_WHITE = 2**16 - 1
OVERSHOOT = 0.1  # of the range, which a bicubic resize may add at either end
DIMMEST, BRIGHT = 32, 200  # of 255. Normalised images stay below the first, and their outliers below the second
FEW_DARK = 3
MOST_HELD = 2**28  # bytes
KINDS = "a path, a PIL image, or an array or a tensor of the shape [H, W], [H, W, C] or [C, H, W] with C = 1, 3 or 4"


class Glance(NamedTuple):
    """What is kept of an image while the others are looked at."""

    digest: bytes
    dtype: np.dtype[Any]
    least: float
    most: float


def as_files(
    images: Iterable[Any], folder: Path, start: int = 0, scaled: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray
) -> list[str]:
    """A file for each image, or for the first of them if they are large. They are read once, and count from `start`.

    Those that are not paths are `scaled`, and written into `folder` to be read at once.
    """
    files, held, size = [], {}, 0
    for row, image in enumerate(images):
        files.append(image if isinstance(image, str) else str(folder / file_name(row)))
        if not isinstance(image, str):
            values, orientation = _values(image, start + row)
            held[files[-1]] = scaled(values).copy(), orientation  # a generator may fill the same array again
            if (size := size + values.nbytes) >= MOST_HELD:
                break
    whites = _whites([Glance(b"", own.dtype, float(own.min()), float(own.max())) for own, _ in held.values()])
    with writing(folder):
        for file, (values, orientation) in held.items():
            Path(file).write_bytes(_png(_levels(values, whites[values.dtype]), orientation, compression=0))
    return files


def file_name(row: int) -> str:
    return f"{row:09}.png"  # the index sorts by name, and so keeps the rows' order


def glance_at(image: Any, row: int) -> Glance | str:
    """A path stays a path."""
    return str(user_path(image)) if isinstance(image, str | os.PathLike) else _glance(*_values(image, row))


def write_files(images: Iterable[Any], glances: Sequence[Glance | str], folder: Path) -> None:
    """Reads the images a second time, since what a value means depends on all of them."""
    whites = _whites([each for each in glances if isinstance(each, Glance)])
    if not whites:
        return
    with tracked("storing the images", len(glances), "images") as advance:
        for row, (image, glance) in enumerate(zip(images, glances, strict=True)):
            if isinstance(glance, Glance):
                values, orientation = _values(image, row)
                if _glance(values, orientation).digest != glance.digest:
                    raise UserError(
                        f"image {row} is another each time that it is read. Take the random transforms out of the "
                        "Dataset: fastdg augments the images itself."
                    )
                with writing(folder):
                    (folder / file_name(row)).write_bytes(_png(_levels(values, whites[values.dtype]), orientation))
            advance(1)


def _values(image: Any, row: int) -> tuple[NDArray[Any], int]:
    """`[H, W, C]`, and EXIF's orientation."""
    is_tensor = hasattr(image, "detach")
    if isinstance(image, Mapping):  # as in Hugging Face's parquet files
        image = image.get("bytes")
    try:
        with reading():
            if isinstance(image, bytes):
                image = open_image(io.BytesIO(image))
            if isinstance(image, Image.Image):
                orientation = orientation_of(image)
                mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
                values = np.atleast_3d(np.asarray(image if is_deep_grey(image) else image.convert(mode)))
                return values.astype(values.dtype.newbyteorder("="), copy=False), orientation
            if is_tensor:  # numpy lacks some of torch's floats
                image = (image.float() if image.is_floating_point() else image).numpy(force=True)
            values = np.asarray(image)
    except Unreadable as error:
        raise UserError(f"image {row} cannot be read: {error}.") from None
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and values.shape[0] in PNG_COLOURS and (is_tensor or values.shape[2] not in PNG_COLOURS):
        values = values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[2] not in PNG_COLOURS or values.dtype.kind not in "buif" or not values.size:
        what = f"has the shape {list(np.shape(image))}" if values.ndim else f"is {str(image)[:40]}"
        raise UserError(f"image {row} {what}, and must be {KINDS}.")
    return values, 1


def _glance(values: NDArray[Any], orientation: int) -> Glance:
    digest = hashlib.sha256(repr([values.shape, values.dtype.str, orientation]).encode() + values.tobytes())
    return Glance(digest.digest(), values.dtype, float(values.min()), float(values.max()))


def _whites(glances: list[Glance]) -> dict[np.dtype[Any], int]:
    """The value of white in each type. The images of one kind are judged together, as any one of them may be dark."""
    whites: dict[np.dtype[Any], int] = {np.dtype(bool): 1, np.dtype(np.uint8): 255, np.dtype(np.uint16): DEEP_WHITE}
    in_use = {each.dtype for each in glances}
    for kinds in ("f", "iu"):
        if own := [each for each in glances if each.dtype.kind in kinds and each.dtype not in whites]:
            whites |= dict.fromkeys({each.dtype for each in own}, _white_of(own, are_floats=kinds == "f"))
    return {dtype: whites[dtype] for dtype in in_use}


def _white_of(glances: list[Glance], are_floats: bool) -> int:
    leasts, mosts = np.array([(each.least, each.most) for each in glances]).T
    least, most = leasts.min(), mosts.max()
    if not np.isfinite([least, most]).all():
        raise UserError("the images hold values that are NaN or infinite. Replace those, as np.nan_to_num does.")
    over = OVERSHOOT if are_floats else 0
    if least >= -over and most <= 1 + over:
        return 1
    if DIMMEST < most <= 255 * (1 + over) and least >= (-255 * over if most > BRIGHT else 0):
        if are_floats and ((mosts > 0) & (mosts <= 1 + over)).sum() > max(FEW_DARK, len(mosts) / 5):
            raise UserError("some of the images run from 0 to 1, and others from 0 to 255. Give them all one scale.")
        return 255
    if not are_floats and least >= 0 and 255 < most <= DEEP_WHITE:
        return DEEP_WHITE
    raise UserError(
        f"the images' values run from {least:.4g} to {most:.4g}, which does not say what is black and what is white. "
        "Give uint8, uint16, or floats from 0 to 1. If they are normalised, leave that step out: fastdg does it itself."
    )


def _levels(values: NDArray[Any], white: int) -> NDArray[Any]:
    if white == DEEP_WHITE:
        return values.astype(">u2")
    if values.dtype == np.uint8:
        return values
    levels: NDArray[np.uint8] = (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return levels


def _png(levels: NDArray[Any], orientation: int, compression: int = 1) -> bytes:
    """Pillow cannot write colour of 16 bits."""
    height, width, channels = levels.shape
    rows = np.ascontiguousarray(levels).reshape(height, -1).view(np.uint8)
    from_above = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)  # each row names its filter, "up"
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, 8 * levels.itemsize, PNG_COLOURS[channels])]
    if orientation > 1:
        exif = Image.Exif()
        exif[EXIF_ORIENTATION] = orientation
        chunks.append(b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0"))
    chunks += [b"IDAT" + zlib.compress(from_above.tobytes(), compression), b"IEND"]
    framed = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])
