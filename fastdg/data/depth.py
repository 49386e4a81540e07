"""Images with more than 8 bits a channel: their values as they are stored, and how those become 8 bits."""

import re
import sys
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin

PixelRange = Sequence[float] | None  # data.pixel_range: the values of black and of white
STRETCHED = (-np.inf, np.inf)  # as a range: from each image's own least value to its greatest

BITS_PER_SAMPLE, PHOTOMETRIC, WHITE_IS_ZERO = 258, 262, 0  # TIFF's two tags, and a value of the second
NO_DATA = 42113  # GDAL's tag, with the value that marks a gap in a map
LOWEST, HIGHEST = -9999, 1e30  # these and all beyond them are the usual marks for a gap
COLOUR_16 = re.compile(r"([RGBAX]+;16)([BLN])")  # Pillow's name for such data, which ends in the byte order

# Pillow can unpack these greys too, and lacks only their rows in its table of TIFF's kinds.
for order, mode in ((TiffImagePlugin.II, "I;16"), (TiffImagePlugin.MM, "I;16B")):
    for photometric in (0, 1):
        TiffImagePlugin.OPEN_INFO.setdefault((order, photometric, (1,), 1, (12,), ()), ("I;16", "I;12"))
        TiffImagePlugin.OPEN_INFO.setdefault((order, photometric, (1,), 1, (16,), ()), (mode, mode))


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def is_deep(image: Image.Image) -> bool:
    """For an image that has just been opened."""
    return is_deep_grey(image) or any(COLOUR_16.fullmatch(_raw_mode(tile)) for tile in getattr(image, "tile", ()))


def full_white(image: Image.Image) -> float:
    if image.mode == "F":
        return 1.0
    return 2**12 - 1 if getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE) == (12,) else 2**16 - 1


def stored_values(image: Image.Image, reopen: Callable[[], Image.Image]) -> NDArray[np.float32]:
    """`[H, W]` or `[H, W, 3]`. Of a colour Pillow keeps the high byte, and in the other byte order the low one."""
    if is_deep_grey(image):
        return np.asarray(image, np.float32)
    with reopen() as again:
        assert isinstance(again, ImageFile.ImageFile)
        again.tile = [_in_the_other_order(tile) for tile in again.tile]
        values: NDArray[np.float32] = np.asarray(image, np.float32) * 256 + np.asarray(again)
        return values[..., :3]


def measured_values(image: Image.Image, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Without those that only mark a gap."""
    gap = np.float32(getattr(image, "tag_v2", {}).get(NO_DATA, np.nan))
    measured: NDArray[np.float32] = values[(values > LOWEST) & (values < HIGHEST) & (values != gap)]
    return measured


def to_8_bits(image: Image.Image, values: NDArray[np.float32], pixel_range: PixelRange) -> Image.Image:
    """Without a range, white is the most that the depth allows, or the image's largest value if that is higher."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    black, white = pixel_range or (0, max(full_white(image), float(values.max())))
    if pixel_range is STRETCHED:
        measured = measured_values(image, values)
        black, white = (float(measured.min()), float(measured.max())) if len(measured) else (0, 1)
    levels = ((values - black) * (255 / (white - black or 1))).clip(0, 255).round().astype(np.uint8)
    if white_is_zero(image):
        levels = 255 - levels
    if "transparency" in image.info:
        is_clear = (np.atleast_3d(values) == image.info["transparency"]).all(axis=2)
        levels[is_clear] = 255
    shown = Image.fromarray(levels)
    if image.mode == "RGBA":
        shown.putalpha(image.getchannel("A"))
    return shown


def white_is_zero(image: Image.Image) -> bool:
    return bool(getattr(image, "tag_v2", {}).get(PHOTOMETRIC) == WHITE_IS_ZERO)


def _raw_mode(tile: "ImageFile._Tile") -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _in_the_other_order(tile: "ImageFile._Tile") -> "ImageFile._Tile":
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    mode = COLOUR_16.sub(lambda match: match[1] + other[match[2]], _raw_mode(tile))
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
