"""One image file's pixels: in each of the ways that data.pixels names."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.Image import Transpose

from fastdg.common.errors import UserError, first_line
from fastdg.data.depth import PixelRange, is_deep, is_deep_grey, stored_values, to_8_bits

if TYPE_CHECKING:
    from torch import Tensor

MOST_PIXELS = 250_000_000  # the largest camera sensors have 200 million
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")  # not all: Pillow's EPS runs a program
HEIC_MARKS = (b"ftyphei", b"ftyphev")  # from the fifth byte
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_FILLER = b"".join(bytes([*range(1, 255), 0xFF, 0xD0 + number % 8]) for number in range(9))  # with restart markers
EXIF_ORIENTATION = 0x0112
MOST_PAGES = 8  # that are counted

TURNS = {2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM, 5: Transpose.TRANSPOSE}
TURNS |= {6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90}

# Pillow's own limit is below some cameras', and can only be set for the whole process.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)
warnings.filterwarnings("ignore", rf"Image size .* exceeds limit of {MOST_PIXELS} ", Image.DecompressionBombWarning)


class Unreadable(Exception):
    """The message is the reason, without the file's name."""


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Unreadable("not an image, or in a format that Pillow lacks") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Unreadable(f"more than {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file
        raise Unreadable(getattr(error, "strerror", None) or first_line(error)) from None


def open_image(file: IO[bytes]) -> Image.Image:
    """Reads only the header."""
    start = file.read(12)
    formats = _formats(is_boxed=start[4:8] == b"ftyp")
    if "HEIF" not in formats and start[4:].startswith(HEIC_MARKS):
        raise Unreadable('HEIC, which needs `pip install "fastdg[heic]"`')
    image = Image.open(file, formats=formats)
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return image


def orientation_of(image: Image.Image) -> int:
    """EXIF's number, from 1 to 8, for an image that has just been opened. Pillow turns a TIFF by itself."""
    if image.format != "TIFF" and image.info.get("exif"):
        with suppress(Exception):  # a viewer shows the picture whatever its EXIF holds
            exif = Image.Exif()
            exif.load(image.info["exif"])
            if exif.get(EXIF_ORIENTATION) in TURNS:
                return int(exif[EXIF_ORIENTATION])
    return 1


def pages_of(image: Image.Image) -> list[int]:
    """A TIFF's first pages of full size, which leaves out thumbnails and the levels of a pyramid."""
    pages, size = [0], image.size
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        with suppress(Exception):  # the last page, or one of a kind that Pillow lacks
            for page in range(1, MOST_PAGES):
                image.seek(page)
                pages += [page] if image.size == size else []
        image.seek(0)
    return pages


def open_rgb(path: str | Path, pixels: str, pixel_range: PixelRange = None, side: int | None = None) -> Image.Image:
    """With a `side`, it is squeezed to that square, and a JPEG is decoded at a reduced size. Raises `Unreadable`."""
    with reading():
        encoded = Path(path).read_bytes()
        if encoded.startswith(JPEG_START) and not encoded.endswith(JPEG_END):
            encoded += JPEG_END  # a truncated JPEG is read as far as it goes, without Pillow's process-wide switch
        with open_bytes(encoded) as image:
            reduced = image.draft(None, (side, side)) if side else None
            orientation = 1 if pixels == "plain" else orientation_of(image)
            if pixels == "plain":
                image.load()
                image.info.pop("transparency", None)  # it changes no pixel here, and Pillow would warn of that
                shown = image.convert("RGB")
            elif pixels == "channels":
                shown = _as_channels(image, encoded, pixel_range)
            else:
                shown = _as_shown(_in_8_bits(image, encoded, pixel_range))
            if side:
                shown = shown.resize((side, side), Image.Resampling.BILINEAR, reduced[1] if reduced else None)
            return shown.transpose(TURNS[orientation]) if orientation in TURNS else shown


def is_cut_before_its_end_marker(path: str | Path) -> bool:
    """A decoder fills the rest of such a JPEG with grey, and says nothing. Only then does it use bytes put in there."""
    with reading():
        encoded = Path(path).read_bytes().rstrip(b"\0\r\n")
        if not (encoded.startswith(JPEG_START) and encoded.endswith(JPEG_END)):
            return False
        pixels = open_bytes(encoded).tobytes()
        padded = encoded.removesuffix(JPEG_END).rstrip(b"\xff") + JPEG_FILLER + JPEG_END
    try:
        return open_bytes(padded).tobytes() != pixels
    except OSError:
        return True


def load_image(
    path: str | Path, plain: bool = False, pixel_range: PixelRange = None, channels: bool = False
) -> "Tensor":
    """Reads an image as training does, before any resize, and gives uint8 `[3, H, W]`.

    Set `plain` or `channels` for a model that was trained with that value of `data.pixels`. A loaded model's
    `pixel_range` is the `data.pixel_range` that it was trained with.
    """
    import torch  # the rest of this package indexes and checks data without waiting for it

    try:
        image = open_rgb(path, "plain" if plain else "channels" if channels else "viewer", pixel_range)
    except Unreadable as error:
        raise UserError(f"cannot read the image {path}: {error}.") from None
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def open_bytes(encoded: bytes) -> Image.Image:
    return open_image(io.BytesIO(encoded))


@cache
def _formats(is_boxed: bool) -> tuple[str, ...]:
    """HEIF's reader is loaded only for a file that begins as HEIF and AVIF do."""
    if is_boxed:
        with suppress(ImportError):  # it is an extra, and `open_image` says when a file needs it
            from pillow_heif import register_heif_opener

            register_heif_opener()
    Image.init()
    return tuple(name for name in FORMATS if name in Image.OPEN)


def _in_8_bits(image: Image.Image, encoded: bytes, pixel_range: PixelRange) -> Image.Image:
    if is_deep_grey(image) or (pixel_range and is_deep(image)):
        return to_8_bits(image, stored_values(image, partial(open_bytes, encoded)), pixel_range)
    return image


def _as_channels(image: Image.Image, encoded: bytes, pixel_range: PixelRange) -> Image.Image:
    """Grey pages become red, green and blue. Whatever follows the third channel is left out."""
    if len(pages := pages_of(image)) == 1 or len(image.getbands()) > 1:
        return _in_8_bits(image, encoded, pixel_range).convert("RGB")
    channels = [Image.new("L", image.size)] * 3
    for number, page in enumerate(pages[:3]):
        image.seek(page)
        channels[number] = _in_8_bits(image, encoded, pixel_range).convert("L")
    return Image.merge("RGB", channels)


def _as_shown(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(Exception):  # a damaged profile, or a Pillow without littleCMS: the plain conversion is used
            from PIL import ImageCms

            profile = io.BytesIO(image.info["icc_profile"])
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
