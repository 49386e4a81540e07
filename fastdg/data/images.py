"""One image file. Pillow defines what its pixels are; the fast decoders get only the files on which they agree."""

import io
import os
import zlib
from enum import IntEnum
from pathlib import Path

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from fastdg.errors import UserError, first_line

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)  # what Pillow raises on a bad file
JPEG_START, JPEG_END, PNG_END = b"\xff\xd8", b"\xff\xd9", b"IEND\xaeB`\x82"
TAIL = 4096  # bytes


class Encoding(IntEnum):
    JPEG = 0  # whole, and colour or grey
    PNG = 1  # whole, 8-bit, and colour or grey
    OTHER = 2  # left to Pillow


def read_header(path: str | Path) -> tuple[int, int, Encoding, int]:
    """Width, height, encoding and a digest, without decoding. Raises one of `UNREADABLE`."""
    with Path(path).open("rb") as file, Image.open(file) as image:
        length = os.fstat(file.fileno()).st_size
        file.seek(max(0, length - TAIL))
        tail = file.read()
        # Checkpoints store these. In a compressed file, nearly any edit changes the length or the last bytes.
        digest = (length % 2**31) << 32 | zlib.crc32(tail)
        plain = image.mode in ("RGB", "L")
        if plain and image.format == "JPEG" and tail.endswith(JPEG_END):
            return *image.size, Encoding.JPEG, digest
        if plain and image.format == "PNG" and tail.endswith(PNG_END):
            return *image.size, Encoding.PNG, digest
        return *image.size, Encoding.OTHER, digest


def open_rgb(path: str | Path) -> Image.Image:
    try:
        encoded = Path(path).read_bytes()
        if encoded.startswith(JPEG_START) and not encoded.endswith(JPEG_END):
            # VLCS has truncated JPEGs. This reads them as DomainBed does, without Pillow's process-wide switch.
            encoded += JPEG_END
        with Image.open(io.BytesIO(encoded)) as image:
            return image.convert("RGB")
    except UNREADABLE as error:
        raise UserError(f"cannot read the image {path}: {why_unreadable(error)}. Replace or remove it.") from None


def why_unreadable(error: Exception) -> str:
    return "not an image" if isinstance(error, UnidentifiedImageError) else first_line(error)


def load_image(path: str | Path) -> Tensor:
    """The image as training sees it before any resize: uint8 [3, H, W]."""
    return torch.from_numpy(np.array(open_rgb(path))).permute(2, 0, 1).contiguous()
