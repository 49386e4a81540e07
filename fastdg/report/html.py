"""Pages that are one file, and load nothing from anywhere. Their templates are in this folder."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from matplotlib.figure import Figure
from PIL import Image

from fastdg import __version__
from fastdg.data.depth import PixelRange
from fastdg.data.images import Unreadable, open_rgb
from fastdg.report.drawing import rendered

THUMBNAIL = 200  # pixels


def template(name: str, shorten: Callable[[str], str] = str, **filters: Callable[..., Any]) -> Template:
    """Every text that is put into the page goes through `shorten`."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=name.endswith(".html"),
        undefined=StrictUndefined,
        finalize=lambda value: shorten(value) if type(value) is str else value,  # a macro's result is markup
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update({"data_url": data_url, "thumbnail": thumbnail} | filters)
    return environment.get_template(name, globals={"version": __version__})


def thumbnail(path: str, pixels: str = "viewer", pixel_range: PixelRange = None) -> Image.Image | None:
    """None if the file has gone since it was read."""
    try:
        picture = open_rgb(path, pixels, pixel_range)
    except Unreadable:
        return None
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    return picture


def data_url(picture: Figure | Image.Image) -> str:
    if isinstance(picture, Figure):
        return "data:image/svg+xml;base64," + base64.b64encode(rendered(picture, "svg")).decode()
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
