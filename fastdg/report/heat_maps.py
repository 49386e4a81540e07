"""Heat maps beside their images, as one picture or as a page."""

import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from fastdg.report.drawing import short, styled
from fastdg.report.html import template

LONGEST_SIDE = 256  # pixels
ACROSS = 3


class Pictured(NamedTuple):
    path: str
    caption: str
    picture: Image.Image


def side_by_side(image: NDArray[np.uint8], heat: NDArray[np.float32]) -> Image.Image:
    """`image` is [H, W, 3], and `heat` a coarse map of it from 0 to 1."""
    scale = LONGEST_SIDE / max(image.shape[:2])
    size = max(1, round(scale * image.shape[1])), max(1, round(scale * image.shape[0]))
    plain = Image.fromarray(image).resize(size, Image.Resampling.BILINEAR)
    smooth = np.array(Image.fromarray(heat).resize(size, Image.Resampling.BILINEAR))
    colours = Image.fromarray(colormaps["inferno"](smooth, bytes=True)).convert("RGB")
    both = Image.new("RGB", (2 * size[0] + 4, size[1]), "white")
    both.paste(plain)
    both.paste(Image.blend(plain.convert("L").convert("RGB"), colours, 0.65), (size[0] + 4, 0))
    return both


@styled()
def render(title: str, pictures: list[Pictured], kind: str) -> bytes:
    if kind == "html":
        return template("heat_maps.html").render(title=title, pictures=pictures).encode(errors="backslashreplace")
    across, (width, height) = min(ACROSS, len(pictures)), pictures[0].picture.size
    down = math.ceil(len(pictures) / across)
    figure = Figure((3.6 * across, (min(3.5 * height / width, 3.5) + 0.5) * down), layout="constrained")
    for number, (path, caption, picture) in enumerate(pictures, 1):
        axes = figure.add_subplot(down, across, number)
        axes.imshow(picture)
        axes.set_title(f"{short(caption, 44)}\n{short('/'.join(Path(path).parts[-2:]), 44)}", fontsize=8)
        axes.set_axis_off()
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=130)
    return content.getvalue()
