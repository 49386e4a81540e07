"""A contact sheet: a row for each class, and a few images of each domain along it."""

import io
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastdg.common.outputs import OutputFile
from fastdg.data.images import Unreadable
from fastdg.data.index import Index

T = TypeVar("T")

SIDE, GAP, MARGIN, HEADING = 72, 12, 170, 28  # pixels
PER_ROW, MOST_DOMAINS, MOST_CLASSES = 16, 16, 70


def save_picture(picture: Image.Image, out: OutputFile) -> None:
    content = io.BytesIO()
    picture.save(content, "PNG" if out.kind == "png" else "JPEG")
    out.write(content.getvalue())


def draw_sheet(index: Index) -> Image.Image:
    """Of very many classes or domains, it shows only some."""
    domains = evenly_spaced(list(index.counts()), MOST_DOMAINS)
    classes = evenly_spaced(index.classes, MOST_CLASSES)
    each = max(1, PER_ROW // max(1, len(domains)))
    block = each * (SIDE + 2) + GAP
    font = ImageFont.load_default(15)
    sheet = Image.new("RGB", (MARGIN + len(domains) * block, HEADING + len(classes) * (SIDE + 2)), "#e8e8e8")
    draw = ImageDraw.Draw(sheet)

    def write(name: str, x: int, y: int, room: int) -> None:
        name = " ".join(name.encode(errors="replace").decode().split())
        while draw.textlength(name, font) > room:
            name = name.removesuffix("…")[:-1] + "…"
        draw.text((x, y), name, "black", font, anchor="lm")

    for column, domain in enumerate(domains):
        write(domain, MARGIN + column * block, HEADING // 2, block - GAP)
    for line, name in enumerate(classes):
        write(name, 6, HEADING + line * (SIDE + 2) + SIDE // 2, MARGIN - GAP)
    for domain, name, rows in index.class_spans():
        if domain in domains and name in classes:
            x, y = MARGIN + domains.index(domain) * block, HEADING + classes.index(name) * (SIDE + 2)
            for number, row in enumerate(evenly_spaced(range(rows.start, rows.stop), each)):
                with suppress(Unreadable):
                    image = index.picture(row, SIDE)
                    sheet.paste(image, (x + number * (SIDE + 2), y))
    return sheet


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[position] for position in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
