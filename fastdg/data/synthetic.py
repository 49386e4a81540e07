"""The demo's data: synthetic digits in four styles, drawn from pen strokes and written as ordinary image files."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from fastdg.common.cached_folders import cached_folder
from fastdg.common.errors import UserError
from fastdg.common.paths import cache_folder

log = logging.getLogger(__name__)

Floats = NDArray[np.float64]
Rng = np.random.Generator

ROOT_NAME = "synthetic:digits"  # the value of data.root that asks for this set
SIZE = 32
CANVAS = 3 * SIZE  # strokes are drawn large and shrunk, which smooths their edges
PER_CLASS = 80


def _arc(x: float, y: float, rx: float, ry: float, start: float, stop: float) -> list[tuple[float, float]]:
    """Points of an ellipse. Degrees run clockwise from three o'clock."""
    return [(x + rx * np.cos(angle), y + ry * np.sin(angle)) for angle in np.radians(np.linspace(start, stop, 12))]


# One line for each digit, in a box that reaches from -1 to 1 with y pointing down.
STROKES = [
    _arc(0, 0, 0.6, 1, 0, 360),
    [(-0.35, -0.6), (0.1, -1), (0.1, 1)],
    [*_arc(0, -0.5, 0.55, 0.5, 180, 400), (-0.6, 1), (0.65, 1)],
    _arc(0, -0.52, 0.5, 0.48, 200, 450) + _arc(0, 0.48, 0.58, 0.52, 270, 520),
    [(0.3, 1), (0.3, -1), (-0.7, 0.4), (0.7, 0.4)],
    [(0.55, -1), (-0.4, -1), *_arc(-0.05, 0.38, 0.62, 0.62, 230, 510)],
    _arc(0.4, 0.35, 0.95, 1.35, 270, 180) + _arc(0, 0.45, 0.55, 0.55, 180, -180),
    [(-0.6, -1), (0.6, -1), (-0.15, 1)],
    _arc(0, -0.54, 0.46, 0.46, 90, 450) + _arc(0, 0.46, 0.58, 0.54, 270, -90),
    [*_arc(0, -0.45, 0.55, 0.55, 0, 360), (0.45, 0.4), (0.1, 1)],
]


def _glyph(digit: int, thickness: tuple[float, float], rng: Rng) -> Image.Image:
    """A mask of the digit, slanted, bent and moved at random."""
    points = np.array(STROKES[digit])
    points = points + 0.08 * np.sin(points[:, ::-1] * rng.uniform(1, 3, 2) + rng.uniform(0, 2 * np.pi, 2))
    points = points @ (np.diag(rng.uniform(0.5, 0.72, 2)) + rng.normal(0, 0.07, (2, 2))) + rng.normal(0, 0.06, 2)
    mask = Image.new("L", (CANVAS, CANVAS))
    line = ((points + 1) * CANVAS / 2).ravel().tolist()
    ImageDraw.Draw(mask).line(line, fill=255, width=round(rng.uniform(*thickness) * CANVAS), joint="curve")
    return mask.resize((SIZE, SIZE), Image.Resampling.BILINEAR)


def _paint(mask: Image.Image, ink: Floats, ground: Floats) -> Floats:
    cover = np.asarray(mask, np.float64)[..., None] / 255
    return cover * ink + (1 - cover) * ground


def _pen(digit: int, rng: Rng) -> Floats:
    paper = rng.uniform(205, 250) + rng.normal(0, 5, (SIZE, SIZE, 1))
    return _paint(_glyph(digit, (0.04, 0.08), rng), rng.uniform(0, (50, 50, 140)), paper)


def _neon(digit: int, rng: Rng) -> Floats:
    mask = _glyph(digit, (0.05, 0.09), rng)
    colour = rng.permutation([255, rng.uniform(60, 255), 60])
    glow = _paint(mask.filter(ImageFilter.GaussianBlur(2)), colour, rng.uniform(0, 40, 3))
    return _paint(mask, (colour + 255) / 2, glow)


def _poster(digit: int, rng: Rng) -> Floats:
    ground = rng.uniform(0, 255, 3)
    return _paint(_glyph(digit, (0.1, 0.16), rng), (ground + rng.uniform(90, 165, 3)) % 255, ground)


def _collage(digit: int, rng: Rng) -> Floats:
    patches = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    ground = np.asarray(patches, np.float64) + rng.normal(0, 10, (SIZE, SIZE, 3))
    return _paint(_glyph(digit, (0.07, 0.12), rng), 255 - ground, ground)


STYLES: dict[str, tuple[Callable[[int, Rng], Floats], str]] = {
    "collage": (_collage, "png"),
    "neon": (_neon, "png"),
    "pen": (_pen, "jpg"),
    "poster": (_poster, "jpg"),
}


def draw_digits(root: Path, per_class: int) -> None:
    rng = np.random.default_rng(0)
    for style, (draw, extension) in STYLES.items():
        for digit in range(10):
            folder = root / style / str(digit)
            folder.mkdir(parents=True)
            for number in range(per_class):
                pixels = draw(digit, rng).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / f"{number:03}.{extension}", quality=92)


def data_root(root: str | None) -> str | Path:
    """Where `data.root` points."""
    if root is None:
        raise UserError("data.root is not set. Add data.root=FOLDER, such as a folder of <domain>/<class>/<image>.")
    return _synthetic_root() if root == ROOT_NAME else root


def _synthetic_root() -> Path:
    def draw(root: Path) -> None:
        log.info("drawing synthetic digits in %s", root)
        draw_digits(root, PER_CLASS)

    return cached_folder(cache_folder() / "synthetic-digits-v1", draw)
