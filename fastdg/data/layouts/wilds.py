"""WILDS's folders as they are published. Each image gets the set that WILDS's own classes give it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

from fastdg.common.errors import UserError, listed
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.columns import simplified
from fastdg.data.layouts.labels import whole_number
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.parts import WILDS_PARTS
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.tables import TextTable
from fastdg.data.wilds import ID_TEST, ID_VAL, OTHER_REGION, TEST, TRAIN, VAL, WHERE_TO_GET, WILDS, WildsData

T = TypeVar("T")

# The folder of the images, the table that has a row for each, and the columns of it that are read.
FILES = {
    "camelyon17": ("patches", "metadata.csv", ("patient", "node", "x_coord", "y_coord", "tumor", "center", "split")),
    "iwildcam": ("train", "metadata.csv", ("filename", "y", "location_remapped", "split")),
    "fmow": ("images", "rgb_metadata.csv", ("category", "timestamp", "country_code", "split")),
    "rxrx1": ("images", "metadata.csv", ("experiment", "plate", "well", "site", "sirna_id", "dataset")),
}
PUT_BACK = "Put the table back as it was published"
OOD_HOSPITALS = {1: VAL, 2: TEST}
FIRST_VAL_YEAR, FIRST_TEST_YEAR = 2013, 2016

# Each one's path below the folder of images, its domain, class and set. The classes sort as WILDS's numbers do.
Images = Iterator[tuple[str, str, str, str]]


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
        cause = f"{column} is {self.cells[column][:40]!r}, and must be {wanted}"
        return UserError(f"{self.table}, line {self.line}: {cause}. {PUT_BACK}.")


def wilds_in(root: Path, config: DataConfig) -> WildsData | None:
    """With `data.columns`, the user has chosen to read its table as any other."""
    return WILDS.get(config.layout) if config.layout != "auto" or config.columns else _recognise(root)


def read_wilds(survey: Survey, data: WildsData) -> Listing:
    """It does not walk the folders, since the table names every image."""
    root, (folder, table, columns) = survey.root, FILES[data.name]
    if survey.config.multilabel:
        raise UserError(f"{data.title} has one class for each image. Set data.multilabel=false.")
    _check_release(root, data)
    listing = Listing(root, data.name, survey.config)
    for path, domain, label, name in READERS[data.name](_rows(survey, listing, table, *columns), survey, listing):
        listing.paths[domain, label, WILDS_PARTS[name]].append(f"{folder}/{path}")
    if not listing.paths:
        raise UserError(f"{root / table} has no row of any set of {data.title}. {PUT_BACK}.")
    return listing


def _recognise(root: Path) -> WildsData | None:
    """By its table's columns, or else by its name, as an older version has other tables."""
    with suppress(OSError):  # the reader that follows says what cannot be read
        if _versions(root):
            for name, (_, table, columns) in FILES.items():
                if (root / table).is_file() and not _header(Survey(root, DataConfig()), table, columns)[1]:
                    return WILDS[name]
            return WILDS.get(root.name.rpartition("_v")[0])
    return None


def _versions(root: Path) -> list[str]:
    return sorted(path.stem.removeprefix("RELEASE_v") for path in root.glob("RELEASE_v*.txt"))


def _check_release(root: Path, data: WildsData) -> None:
    fetch = f"Get version {data.version} from {WHERE_TO_GET}"
    if not root.exists():
        others = [path.name for path in sorted(root.parent.glob(f"{data.name}_v*")) if path.is_dir()]
        hint = f" {root.parent} has {listed(others)}." if others else ""
        raise UserError(f"no data: {root} does not exist.{hint} {fetch}, and set data.root to its {data.folder}.")
    if not root.is_dir():
        raise UserError(f"{root} is a file. Set data.root to the unpacked folder {data.folder}.")
    if (root / data.folder).is_dir():
        raise UserError(f"{root} is the folder above {data.title}. Set data.root={root / data.folder}.")
    if (found := _recognise(root)) and found != data:
        raise UserError(f"{root} holds {found.title}, not {data.title}. Use the config {found.name}, or another root.")
    if (versions := _versions(root)) and data.version not in versions:
        cause = f"{root} is version {listed(versions)} of {data.title}, and fastdg reads version {data.version}"
        raise UserError(f"{cause}. {fetch}.")
    folder, table, _ = FILES[data.name]
    for name in (table, f"RELEASE_v{data.version}.txt", folder):
        _require(root / name, data)


def _require(path: Path, data: WildsData) -> Path:
    if not path.exists():
        raise UserError(
            f"{path.parent} has no {path.name}, which is part of {data.title} v{data.version}. Check data.root, or "
            f"unpack the whole archive again. It is at {WHERE_TO_GET}."
        )
    return path


def _header(survey: Survey, name: str, columns: tuple[str, ...]) -> tuple[TextTable, list[str]]:
    """The table, and those of these columns that it lacks."""
    table = TextTable(survey, survey.root / name, {"path": columns[0], "label": columns[1]})
    return table, [column for column in columns if simplified(column) not in table.headings]


def _rows(survey: Survey, listing: Listing, name: str, *columns: str) -> Iterator[Row]:
    listing.annotations.append(path := _require(listing.root / name, WILDS[listing.layout]))
    table, missing = _header(survey, name, columns)
    if missing:
        has = listed(list(filter(None, table.names))) or "none"
        raise UserError(f"{path} lacks the columns {listed(missing)}. It has {has}. {PUT_BACK}.")
    positions = {column: table.headings.index(simplified(column)) for column in columns}
    for line, row in table.whole_rows(max(positions.values()) + 1):
        if "".join(row).strip():
            yield Row(path, line, {column: row[at].strip() for column, at in positions.items()})


def _camelyon17(rows: Iterator[Row], survey: Survey, listing: Listing) -> Images:
    """The table's split is a random tenth of every hospital. It counts only in those that are trained on."""
    for row in rows:
        slide, hospital = f"patient_{row.number('patient'):03}_node_{row.number('node')}", row.number("center")
        path = f"{slide}/patch_{slide}_x_{row.number('x_coord')}_y_{row.number('y_coord')}.png"
        name = OOD_HOSPITALS.get(hospital) or row.choice("split", {"0": TRAIN, "1": ID_VAL, "2": TEST, "3": VAL})
        yield path, f"hospital_{hospital}", row.choice("tumor", {"0": "normal", "1": "tumor"}), name


def _iwildcam(rows: Iterator[Row], survey: Survey, listing: Listing) -> Images:
    species = {}
    if (listing.root / "categories.csv").exists():
        species = {row.number("y"): row.cells["name"] for row in _rows(survey, listing, "categories.csv", "y", "name")}
    else:
        listing.tell("there is no categories.csv, so the classes are numbers without the species' names")
    sets = {name: name for name in WILDS_PARTS}
    for row in rows:
        number, domain = row.number("y"), f"location_{row.number('location_remapped')}"
        label = " ".join([f"{number:03}", *species.get(number, "").split()])
        yield row.text("filename"), domain, label, row.choice("split", sets)


def _fmow(rows: Iterator[Row], survey: Survey, listing: Listing) -> Images:
    """An image is in a set only if both its year and fMoW's own split say so, which leaves most images in none."""
    countries = _rows(survey, listing, "country_code_mapping.csv", "alpha-3", "region")
    regions = {row.cells["alpha-3"]: row.cells["region"] for row in countries}
    early = {"train": TRAIN, "val": ID_VAL, "test": ID_TEST, "seq": None}
    middle, late = dict.fromkeys(early) | {"val": VAL}, dict.fromkeys(early) | {"test": TEST}
    for position, row in enumerate(rows):  # a file is named after its row
        year = row.year("timestamp")
        if name := row.choice("split", early if year < FIRST_VAL_YEAR else middle if year < FIRST_TEST_YEAR else late):
            listing.region_of[f"images/rgb_img_{position}.png"] = regions.get(row.cells["country_code"]) or OTHER_REGION
            yield f"rgb_img_{position}.png", str(year), row.text("category"), name
    if set(listing.region_of.values()) == {OTHER_REGION}:
        tables = " and ".join(map(str, listing.annotations))
        raise UserError(f"{tables} give no image a region. Put them back as they were published.")


def _rxrx1(rows: Iterator[Row], survey: Survey, listing: Listing) -> Images:
    """Each well has two sites. In a training experiment, the second is the ID test set."""
    for row in rows:
        experiment, site = row.text("experiment"), row.number("site")
        name = row.choice("dataset", {"train": ID_TEST if site == 2 else TRAIN, "val": VAL, "test": TEST})
        path = f"{experiment}/Plate{row.number('plate')}/{row.text('well')}_s{site}.png"
        yield path, experiment, f"{row.number('sirna_id'):04}", name


READERS = {"camelyon17": _camelyon17, "iwildcam": _iwildcam, "fmow": _fmow, "rxrx1": _rxrx1}
