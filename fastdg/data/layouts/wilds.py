"""WILDS's folders as they are published. Each image gets the set that WILDS's own classes give it."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

from fastdg.common.errors import UserError
from fastdg.common.text import Texts
from fastdg.data.layouts.columns import whole_number
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.parts import WILDS_PARTS
from fastdg.data.layouts.table import read_columns
from fastdg.data.layouts.wilds_release import TABLES, check_release, require
from fastdg.data.wilds import ID_TEST, ID_VAL, OTHER_REGION, TEST, TRAIN, VAL, WILDS, WildsData

T = TypeVar("T")

IMAGE_FOLDERS = {"camelyon17": "patches", "iwildcam": "train", "fmow": "images", "rxrx1": "images"}
OOD_HOSPITALS = {1: VAL, 2: TEST}
FIRST_VAL_YEAR, FIRST_TEST_YEAR = 2013, 2016


class Image(NamedTuple):
    path: str  # below its data set's folder of images
    domain: str
    label: str  # named so that the classes sort in the order of WILDS's numbers
    set: str
    region: str = ""


class Row(NamedTuple):
    table: Path
    line: int
    cells: dict[str, str]

    def text(self, column: str) -> str:
        if not re.fullmatch(r"[^\x00-\x1f]+", self.cells[column]):
            raise self.refusal(column, "a name")
        return self.cells[column]

    def number(self, column: str) -> int:
        cell = self.cells[column]
        if not (cell.isdecimal() or (cell := whole_number(cell)).isdecimal()) or len(cell) > 18:
            raise self.refusal(column, "a whole number from 0 up")
        return int(cell)

    def choice(self, column: str, meanings: Mapping[str, T]) -> T:
        cell = self.cells[column]
        if cell not in meanings and (cell := whole_number(cell)) not in meanings:
            raise self.refusal(column, f"one of {', '.join(meanings)}")
        return meanings[cell]

    def year(self, column: str) -> int:
        try:
            time = datetime.fromisoformat(self.cells[column])
            return (time.astimezone(UTC) if time.tzinfo else time).year
        except (ValueError, OverflowError):
            raise self.refusal(column, "a time such as 2016-02-07T09:31:00Z") from None

    def refusal(self, column: str, wanted: str) -> UserError:
        return UserError(
            f"{self.table}, line {self.line}: {column} is {self.cells[column][:40]!r}, and must be {wanted}. "
            "Put the table back as it was published."
        )


def read_wilds(root: Path, data: WildsData, texts: Texts) -> Listing:
    """It does not walk the folders, since the table names every image."""
    check_release(root, data)
    folder = require(root / IMAGE_FOLDERS[data.name], data).name
    table, columns = TABLES[data.name]
    listing = Listing(root, data.name, texts=texts)
    for image in READERS[data.name](_rows(listing, table, *columns), listing):
        path = f"{folder}/{image.path}"
        listing.paths[image.domain, image.label, WILDS_PARTS[image.set]].append(path)
        if image.region:
            listing.region_of[path] = image.region
    if not listing.paths:
        raise UserError(f"{root / table} has no row of any set of {data.title}. Put it back as it was published.")
    return listing


def _rows(listing: Listing, name: str, *columns: str) -> Iterator[Row]:
    table = require(listing.root / name, WILDS[listing.layout])
    listing.annotations.append(table)
    return (Row(table, line, cells) for line, cells in read_columns(table, columns, listing.texts))


def _camelyon17(rows: Iterator[Row], listing: Listing) -> Iterator[Image]:
    """The table's split is a random tenth of every hospital. It counts only in those that are trained on."""
    for row in rows:
        slide, hospital = f"patient_{row.number('patient'):03}_node_{row.number('node')}", row.number("center")
        yield Image(
            f"{slide}/patch_{slide}_x_{row.number('x_coord')}_y_{row.number('y_coord')}.png",
            f"hospital_{hospital}",
            row.choice("tumor", {"0": "normal", "1": "tumor"}),
            OOD_HOSPITALS.get(hospital) or row.choice("split", {"0": TRAIN, "1": ID_VAL, "2": TEST, "3": VAL}),
        )


def _iwildcam(rows: Iterator[Row], listing: Listing) -> Iterator[Image]:
    species = {}
    if (listing.root / "categories.csv").exists():
        species = {row.number("y"): row.cells["name"] for row in _rows(listing, "categories.csv", "y", "name")}
    else:
        listing.tell("there is no categories.csv, so the classes are numbers without the species' names")
    sets = {name: name for name in WILDS_PARTS}
    for row in rows:
        number = row.number("y")
        label = " ".join([f"{number:03}", *species.get(number, "").split()])
        yield Image(
            row.text("filename"), f"location_{row.number('location_remapped')}", label, row.choice("split", sets)
        )


def _fmow(rows: Iterator[Row], listing: Listing) -> Iterator[Image]:
    """An image is in a set only if both its year and fMoW's own split say so, which leaves most images in none."""
    countries = _rows(listing, "country_code_mapping.csv", "alpha-3", "region")
    regions = {row.cells["alpha-3"]: row.cells["region"] for row in countries}
    early = {"train": TRAIN, "val": ID_VAL, "test": ID_TEST, "seq": None}
    middle, late = dict.fromkeys(early) | {"val": VAL}, dict.fromkeys(early) | {"test": TEST}
    for position, row in enumerate(rows):  # a file is named after its row
        year = row.year("timestamp")
        if name := row.choice("split", early if year < FIRST_VAL_YEAR else middle if year < FIRST_TEST_YEAR else late):
            region = regions.get(row.cells["country_code"]) or OTHER_REGION
            yield Image(f"rgb_img_{position}.png", str(year), row.text("category"), name, region)
    if set(listing.region_of.values()) == {OTHER_REGION}:
        tables = " and ".join(str(path) for path in listing.annotations)
        raise UserError(f"{tables} give no image a region. Put them back as they were published.")


def _rxrx1(rows: Iterator[Row], listing: Listing) -> Iterator[Image]:
    """Each well has two sites. In a training experiment, the second is the ID test set."""
    for row in rows:
        experiment, site = row.text("experiment"), row.number("site")
        name = row.choice("dataset", {"train": ID_TEST if site == 2 else TRAIN, "val": VAL, "test": TEST})
        path = f"{experiment}/Plate{row.number('plate')}/{row.text('well')}_s{site}.png"
        yield Image(path, experiment, f"{row.number('sirna_id'):04}", name)


READERS: dict[str, Callable[[Iterator[Row], Listing], Iterator[Image]]] = {
    "camelyon17": _camelyon17,
    "iwildcam": _iwildcam,
    "fmow": _fmow,
    "rxrx1": _rxrx1,
}
