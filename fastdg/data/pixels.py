"""Files that a viewer shows wrongly: deep ones that use a part of their range, further pages, and a fourth channel."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdg.data.depth import PixelRange, full_white, is_deep, measured_values, stored_values
from fastdg.data.images import Unreadable, open_bytes, pages_of, reading
from fastdg.data.index import Index, Ints
from fastdg.data.index.headers import Encoding

FEW_LEVELS, TOO_FEW_LEVELS = 70, 20  # of 256. Fourteen bits in sixteen give 65, and twelve give 17
SAMPLED, MOST_SAMPLED = 32, 128  # files, of a domain and in all
OUTLIERS = 1e-4  # of an image's values at each end, such as a sensor's dead and hot pixels
SET_RANGE = "Set data.pixel_range to the values of black and white, as in [0,4095]"
FEW_FILES = 3  # with an odd transparency, which a folder from the web may have
PAGES = "has further pages. Train with data.pixels=channels to read three as colours, or with plain for the first"
FOURTH = "would be washed out by a last channel that is no transparency. Train with data.pixels=channels to drop it"
OFF_SCALE = "has over 8 bits, and would be nearly black or clipped if it were read as the training images are"


class Span(NamedTuple):
    least: float
    most: float
    white: float  # at the file's own depth

    def levels(self, pixel_range: PixelRange) -> int:
        """How many of 256 it becomes. A value that no one scale covers counts as none."""
        black, white = pixel_range or (0, self.white)
        if not pixel_range and (self.most > 1.1 * white or self.least < -0.1 * white):
            return 0
        return 1 + round(255 * max(0, min(self.most, white) - max(self.least, black)) / (white - black))

    def brightest(self, pixel_range: PixelRange) -> int:
        """The highest level that it reaches, counted in the same way."""
        return self._replace(least=pixel_range[0] if pixel_range else min(0, self.least)).levels(pixel_range)

    def __str__(self) -> str:
        return f"from {self.least:g} to {self.most:g}"


class Contents(NamedTuple):
    span: Span | None  # of a deep image
    pages: int
    has_fourth_channel: bool  # one that is marked as transparency, and does not look like it

    def misread(self, pixels: str, pixel_range: PixelRange, dimmest: int) -> str:
        """How a model would misread this one file, or nothing. The last is as `dimmest_of` gave it in training."""
        if pixels == "viewer" and (self.pages > 1 or self.has_fourth_channel):
            return PAGES if self.pages > 1 else FOURTH
        if pixels == "plain" or not (self.span and dimmest):
            return ""
        is_far_above = pixel_range and self.span.least > 2 * pixel_range[1] - pixel_range[0]
        return OFF_SCALE * bool(is_far_above or self.span.brightest(pixel_range) < min(FEW_LEVELS, dimmest / 3))


def contents_of(path: str | Path) -> Contents:
    """Raises `Unreadable`."""
    with reading():
        reopen = partial(open_bytes, Path(path).read_bytes())
        with reopen() as image:
            pages, ends, has_fourth = pages_of(image), [], False
            for page in pages[:3] if is_deep(image) else []:
                image.seek(page)
                if len(values := measured_values(image, stored_values(image, reopen))):
                    ends += np.quantile(values, [OUTLIERS, 1 - OUTLIERS], method="nearest").tolist()
            if "A" in image.getbands() and image.mode != "LAB":
                alpha = np.asarray(image.getchannel("A"))
                has_fourth = bool(alpha.max() < 128 or ((alpha > 0) & (alpha < 240)).mean() > 0.5)
            return Contents(Span(min(ends), max(ends), full_white(image)) if ends else None, len(pages), has_fourth)


def spans_by_domain(index: Index, rows: Ints) -> dict[str, Span]:
    """Of a sample of the deep images."""
    spans = {}
    for name, found in _sampled(index, rows[index.headers["deep"][rows]]):
        if own := [each.span for each in found.values() if each.span]:
            leasts, mosts, whites = zip(*own, strict=True)
            spans[name] = Span(min(leasts), max(mosts), max(whites))
    return spans


def range_for(index: Index, sources: Ints) -> list[float] | None:
    """One range that holds the values of all the sources' deep images, if they need one."""
    if index.plain or not (spans := spans_by_domain(index, sources)):
        return None
    leasts, mosts, whites = zip(*spans.values(), strict=True)
    whole = Span(min(leasts), max(mosts), max(whites))
    fill_their_depth = (span.levels(None) > 2 * FEW_LEVELS and span.most <= span.white for span in spans.values())
    if whole.white > 1 and all(fill_their_depth):
        return None  # the files say it themselves, and the fast decoders take them
    chosen = [0, whole.white] if whole.levels(None) > 2 * FEW_LEVELS or whole.least == whole.most else [*whole[:2]]
    return [float(str(np.float32(value))) for value in chosen]


def dimmest_of(index: Index, rows: Ints) -> int:
    """The highest level in the darkest of these deep images. A new file that is far darker is in another unit."""
    found = (each for _, some in _sampled(index, rows[index.headers["deep"][rows]]) for each in some.values())
    return min((each.span.brightest(index.pixel_range) for each in found if each.span), default=256)


def misreading(index: Index, is_range_given: bool) -> str:
    """Why a new run or a saved model must not read this data as it is told to, or nothing."""
    if index.plain:  # it promises only DomainBed's pixels
        return ""
    if index.reading == "viewer" and len(paged := np.flatnonzero(index.headers["pages"] > 1)):
        return f"{index.files[paged[0]]} {PAGES}."
    for name, found in _sampled(index, np.flatnonzero(index.headers["encoding"] == Encoding.OTHER)):
        washed = [row for row in found if found[row].has_fourth_channel and index.reading == "viewer"]
        if 2 * len(washed) > len(found) and len(washed) > min(FEW_FILES, len(index.rows_of([name])) / 2):
            return f"like most such files of '{name}', {index.files[washed[0]]} {FOURTH}."
    for name, span in ({} if is_range_given else spans_by_domain(index, np.arange(len(index.files)))).items():
        if span.levels(index.pixel_range) < (TOO_FEW_LEVELS if index.pixel_range else FEW_LEVELS):
            return (
                f"the deep images of '{name}' are in another unit than the training images, and would be nearly black "
                f"or clipped. {SET_RANGE}, or save all the files in one unit."
            )
    return ""


def _sampled(index: Index, rows: Ints) -> Iterator[tuple[str, dict[int, Contents]]]:
    """For each domain, some of its rows. The classes take turns, so that a rare one is seen too."""
    domains = np.unique(index.domain[rows])
    for number in domains:
        own = rows[index.domain[rows] == number]
        own = own[np.lexsort((index.headers["content"][own], index.label[own]))]
        turn = np.arange(len(own)) - np.searchsorted(index.label[own], index.label[own])
        found = {}
        for row in own[turn.argsort(kind="stable")][: max(2, min(SAMPLED, MOST_SAMPLED // len(domains)))].tolist():
            with suppress(Unreadable):
                found[row] = contents_of(index.path(row))
        yield index.domains[number], found
