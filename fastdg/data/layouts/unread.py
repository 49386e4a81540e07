"""Names every file that may hold labels and is not read, with the reason why not."""

import re
import shlex
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import islice
from pathlib import Path

from fastdg.common.errors import UserError, listed
from fastdg.common.text import SAMPLED
from fastdg.data.benchmarks import recognise
from fastdg.data.layouts.columns import SAMPLED_ROWS
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.lists import IMAGE
from fastdg.data.layouts.survey import LIKE_LABELS, LISTS, OTHERS, PACKED, SPREADSHEETS, TABLES, TEXTS, Survey, stem_of
from fastdg.data.layouts.tables import TextTable

MOST_REASONS = 10
COVERING = 0.1  # of the images
MOST_ROWS = 20_000  # that are compared with the folders, from all through a table
NO_LABELS = re.compile(r"readme|licen[cs](?!e.?plate)|copyright|credits|attribution|checksum|md5|sha\d", re.IGNORECASE)
LABELS = re.compile("label|truth", re.IGNORECASE)  # this and the last are in a file's name, and the next is a column's
FACTS = re.compile(
    r".*(licen[cs]|copyright|author|photographer|creator|credit|attribution|width|height|bytes).*|.*url"
    r"|(file|image)?(size|format)|source|owner|date|time|timestamp|year|mode|channels|[wh]|[xy](min|max|\d)"
    r"|split|subset|set|part|partition|k?fold|(is)?(train|val|valid|validation|test)"
)
SHEET_TEXTS = ("sharedStrings.xml", "sheet1.xml", "content.xml")
AS_CSV = "If it holds the labels, save them as a CSV with the columns path and label"


class Concern(IntEnum):
    NONE = 0  # it holds no labels, or the same ones
    WARNING = 1
    DOUBT = 2  # it may well hold the true labels, so the folders are not simply taken for the classes


Reason = tuple[Concern, str]


def name_unread(listing: Listing, survey: Survey, tables: list[TextTable], known: Mapping[Path, Reason]) -> None:
    """Adds a note or a doubt for every file that the listing was not made from. Some reasons are `known` already."""
    from_folders, classes = listing.is_from_folders, sorted(listing.class_sizes())
    benchmark = recognise(sorted(listing.domains))
    is_settled = survey.config.layout != "auto" or bool(benchmark and benchmark.classes == len(classes))
    table_at, texts = {table.path: table for table in tables}, set(survey.to_open(TEXTS))
    listing.watched += [*table_at, *texts]

    def why_not(path: Path) -> Reason:
        if NO_LABELS.search(path.name):
            return Concern.NONE, "by its name it holds no labels"
        if path in table_at:
            return known.get(path) or _why_not_table(table_at[path], listing)
        return known.get(path) or (_why_not_text(survey, path) if path in texts else _why_not_other(path, from_folders))

    (files, sidecars), used = survey.label_files, {*listing.annotations, *listing.containers, listing.legend}
    by_reason: dict[Reason, list[str]] = defaultdict(list)
    for file in (file for file in files if survey.root / file not in used):
        by_reason[why_not(survey.root / file)].append(file)
    if sidecars:
        concern = Concern.DOUBT if from_folders and len(sidecars) >= COVERING * survey.total else Concern.NONE
        by_reason[concern, f"fastdg reads no file that goes with one image. {AS_CSV}"] = sidecars

    groups = sorted(by_reason.items(), key=lambda group: -group[0][0])
    if rest := groups[MOST_REASONS:]:
        reason = rest[0][0][0], "these are too many to explain one by one"
        groups[MOST_REASONS:] = [(reason, [file for _, files in rest for file in files])]
    for (concern, why), files in groups:
        verb = " is not read: " + why if len(files) == 1 else " are not read: " + re.sub("^it ", "each ", why)
        if concern == Concern.DOUBT and from_folders and listing.paths and not is_settled:
            cure = f"If the folders {listed(classes)} are the classes, say so with data.layout=folders"
            listing.doubts.append(f"{listed(files)}{verb}. {cure}.")
        else:
            (listing.warn if concern and not is_settled else listing.tell)(listed(files) + verb)


def is_one_to_one(pairs: Collection[tuple[str, str]]) -> bool:
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def _why_not_table(table: TextTable, listing: Listing) -> Reason:
    from_folders = listing.is_from_folders
    if table.holds_confidences and not table.missing:
        return Concern.WARNING, "it has a confidence column, so it is taken for a model's predictions"
    if (tells_more := _tells_more(table, set(listing.class_sizes())) if from_folders else None) is False:
        return Concern.NONE, "it holds no other labels than the folders"
    if not table.missing:
        where = "the folders" if from_folders else "other files"
        return Concern.DOUBT, f"the labels come from {where}. To use it, make it data.root"
    if len(table.names) == 1:
        if _is_one_for_each(table.survey, table.length) and not table.naming:
            return Concern.DOUBT, f"it has a row for each image, but only one column. {AS_CSV}"
        if not any(" " in cell for cell in table.cells(0)):
            return Concern.NONE, "it has only one column, so it gives no image a label"
    if tells_more or table.naming or (from_folders and table.describes_images):
        return Concern.DOUBT, table.question()
    if not from_folders and any("name" in heading for heading in table.headings):
        key = shlex.quote(f"data.legend={table.path.relative_to(listing.root)}")
        return Concern.NONE, f"it names no image. If it gives the labels their names, add {key}"
    return Concern.WARNING if from_folders else Concern.NONE, "it names no image"


def _tells_more(table: TextTable, classes: set[str]) -> bool | None:
    """Whether a column sorts the images into groups that are not their folders. None if it is not about them."""
    rows = []
    with suppress(UserError):
        every = islice(table.rows(), 0, None, 1 + table.length // MOST_ROWS)
        rows = [[cell.strip() for cell in row] for _, row in every if len(row) >= len(table.names) > 1]
    if not (columns := list(zip(*rows, strict=False))[: len(table.names)]):
        return None
    least = max(len(classes), len(rows)) / 2
    if table.naming:
        if table.length < COVERING * table.survey.images_beside(table.path):
            return False
        key, folders = table.naming[0], [_folders_of(table.survey, cell) for cell in columns[table.naming[0]]]
    elif keys := [at for at, cells in enumerate(columns) if len(classes & set(cells)) > least]:
        key, folders = keys[0], [[cell] for cell in columns[keys[0]]]  # as a row for each patient's folder
    elif table.describes_images:
        key, folders = -1, [[] for _ in rows]
    else:
        return None
    others = [at for at in range(len(columns)) if at != key and not _follows(columns[at], folders)]
    if LABELS.search(table.path.name) and len(others) == len(columns) - 1:  # and none of them is the folders'
        return True
    return any(1 < len(set(columns[at])) <= len(rows) / 2 for at in others if not FACTS.fullmatch(table.headings[at]))


def _folders_of(survey: Survey, cell: str) -> list[str]:
    """From the image's own folder upwards."""
    found = survey.by_stem.get(stem_of(cell), [])
    return (found[0] if len(found) == 1 else cell.replace("\\", "/")).split("/")[-2::-1]


def _follows(cells: Sequence[str], folders: list[list[str]]) -> bool:
    """Whether the cells only repeat one level of the folders, by any names."""
    levels = range(max(map(len, folders)))
    pairings = ({(cell, own[at]) for cell, own in zip(cells, folders, strict=True) if at < len(own)} for at in levels)
    return any(len(pairs) > 1 and is_one_to_one(pairs) for pairs in pairings)


def _why_not_other(path: Path, from_folders: bool) -> Reason:
    """For a file that is not looked into."""
    name = path.name.lower()
    if name.endswith((*TABLES, *TEXTS)):
        return Concern.WARNING, "it cannot be opened, or comes after too many other such files"
    concern, doubt = (Concern.WARNING, Concern.DOUBT) if from_folders else (Concern.NONE, Concern.NONE)
    if name.endswith(PACKED):
        why = "it has no labelled images, or others are used. To use it, make it data.root"
        return doubt if name.endswith(".parquet") else concern, why
    is_like_labels = LIKE_LABELS.search(name) and (name.endswith(OTHERS) or "." not in name)
    return doubt if is_like_labels else concern, f"fastdg does not read this format. {AS_CSV}"


def _why_not_text(survey: Survey, path: Path) -> Reason:
    name, size = path.name.lower(), path.stat().st_size
    if name.endswith(SPREADSHEETS):
        is_doubt = LIKE_LABELS.search(name) or name.endswith(".xls") or _names_images(survey, _cells_of(path))
        return Concern.DOUBT if is_doubt else Concern.NONE, f"fastdg reads no spreadsheets. {AS_CSV}"
    lines = [line.strip() for line in survey.texts.first_lines(path) if line.strip()]
    is_whole = not lines or size <= SAMPLED
    if name.endswith(LISTS):
        length = len(lines) if is_whole else len(lines) * size / sum(map(len, lines))
        return _why_not_list(survey, lines[:SAMPLED_ROWS], length)
    if _names_images(survey, " ".join(lines)) or not is_whole:
        return Concern.DOUBT, f"it may describe the images, but fastdg reads no JSON, XML or YAML. {AS_CSV}"
    return Concern.NONE, "it names no image"


def _why_not_list(survey: Survey, lines: list[str], length: float) -> Reason:
    rows = [re.findall(r"[^\s,;]+", re.sub(rf"(?i)^.*?(?={IMAGE})", "image", line)) for line in lines]
    named = [row for row in rows if any(survey.names_an_image(cell.strip("\"'")) for cell in row)]
    if 2 * len(named) <= len(rows):
        if _is_one_for_each(survey, length):
            return Concern.DOUBT, f"it has a line for each image, but names none. {AS_CSV}"
        return Concern.NONE, "it is no list of images"
    if all(len(row) == 5 and "".join(row[1:]).replace(".", "").isdigit() for row in named):
        return Concern.NONE, "it has four numbers for each image, as a box has, and no label"
    if all(len(line.split()) == 1 and len(row) == 1 for line, row in zip(lines, rows, strict=True)):
        return Concern.WARNING, "it lists images, but no labels"
    concern = Concern.DOUBT if length >= COVERING * survey.total else Concern.WARNING
    return concern, f"it lists images, but is not one of the lists that are read by their names. {AS_CSV}"


def _names_images(survey: Survey, text: str) -> bool:
    named = list(filter(survey.names_an_image, set(re.findall(r"[^\s\"'<>,:\[\]{}]+", text))))
    return sum(not word.isdigit() for word in named) > 2 or 2 * len(named) > survey.total


def _is_one_for_each(survey: Survey, lines: float) -> bool:
    return 0.8 * survey.total < lines < 1.25 * survey.total


def _cells_of(sheet: Path) -> str:
    """The first of a spreadsheet's texts, which Excel and LibreOffice keep in a zip archive."""
    with suppress(OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error), zipfile.ZipFile(sheet) as zipped:
        names = [name for name in zipped.namelist() if name.endswith(SHEET_TEXTS)]
        return " ".join(zipped.open(name).read(SAMPLED).decode(errors="ignore") for name in names[:2])
    return ""
