"""Names every file that may hold labels and is not read, with the reason why not."""

import re
import shlex
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from logging import ERROR, INFO, WARNING
from pathlib import Path

from fastdg.common.errors import MOST_NAMED, UserError, listed
from fastdg.common.text import SAMPLED
from fastdg.data.benchmarks import recognise
from fastdg.data.layouts.listing import Listing, Note
from fastdg.data.layouts.lists import IMAGE, read_lists
from fastdg.data.layouts.survey import LIKE_LABELS, LISTS, OTHERS, PACKED, SPREADSHEETS, TEXTS, Survey, stem_of
from fastdg.data.layouts.tables import TextTable

DOUBT = ERROR  # a file may well hold the true labels, so the folders are not simply taken for the classes
DOMAIN, CLASS = 0, 1  # in a `Place`
COVERING = 0.1  # of the images
MOST_ROWS = 20_000  # that are compared with the folders, from all through a table
NO_LABELS = re.compile(r"(?i)readme|licen[cs](?!e.?plate)|copyright|credits|attribution|checksum|md5|sha\d")
LABELS = re.compile("(?i)label|truth")  # this and the last are in a file's name, and the next is a column's
FACTS = re.compile(
    r".*(licen[cs]|copyright|author|photographer|creator|credit|attribution|width|height|bytes).*|.*url"
    r"|(file|image)?(size|format)|source|owner|date|time|timestamp|year|mode|channels|[wh]|[xy](min|max|\d)"
    r"|split|subset|set|part|partition|k?fold|(is)?(train|val|valid|validation|test)"
)
SHEET_TEXTS = ("sharedStrings.xml", "sheet1.xml", "content.xml")
AS_CSV = "If it holds the labels, save them as a CSV with the columns path and label"


def name_unread(listing: Listing, survey: Survey, tables: list[TextTable], known: Mapping[Path, Note]) -> None:
    """Adds a note or a doubt for every file that the listing was not made from. Some reasons are `known` already."""
    classes, benchmark = sorted(listing.class_sizes()), recognise(sorted(listing.domains))
    is_settled = survey.config.layout != "auto" or bool(benchmark and benchmark.classes == len(classes))
    table_at, texts = {table.path: table for table in tables}, set(survey.to_open(TEXTS))
    listing.watched += [*table_at, *texts]

    def why_not(path: Path) -> Note:
        if NO_LABELS.search(path.name):
            return INFO, "by its name it holds no labels"
        if path in table_at:
            return known.get(path) or _why_not_table(table_at[path], listing)
        if path in texts:
            return _why_not_text(path, survey, listing)
        return _why_not_other(path.name.lower()) if listing.is_from_folders else (INFO, "other files have the labels")

    (files, sidecars), used = survey.label_files, {*listing.annotations, *listing.containers, listing.legend}
    by_reason: dict[Note, list[str]] = defaultdict(list)
    for file in (file for file in files if survey.root / file not in used):
        by_reason[why_not(survey.root / file)].append(file)
    if sidecars:
        level = DOUBT if listing.is_from_folders and len(sidecars) >= COVERING * survey.total else INFO
        by_reason[level, f"fastdg reads no file that goes with one image. {AS_CSV}"] = sidecars

    groups = sorted(by_reason.items(), key=lambda group: -group[0][0])
    if rest := groups[MOST_NAMED:]:
        reason = rest[0][0][0], "these are too many to explain one by one"
        groups[MOST_NAMED:] = [(reason, [file for _, files in rest for file in files])]
    for (level, why), files in groups:
        verb = " is not read: " + why if len(files) == 1 else " are not read: " + re.sub("^it ", "each ", why)
        if level == DOUBT and listing.is_from_folders and listing.paths and not is_settled:
            cure = f"If the folders {listed(classes)} are the classes, say so with data.layout=folders"
            listing.doubts.append(f"{listed(files)}{verb}. {cure}.")
        else:
            listing.notes.append((INFO if is_settled else min(level, WARNING), listed(files) + verb))


def name_pairs(listing: Listing, folders: Listing, role: int) -> Counter[tuple[str, str]]:
    """How many images have each pair of names: the listing's and the folders'."""
    theirs = {path: str(place[role]) for place, paths in folders.paths.items() for path in paths}
    ours = ((str(place[role]), path) for place, paths in listing.paths.items() for path in paths)
    return Counter((name, theirs[path]) for name, path in ours if path in theirs)


def agree(listing: Listing, folders: Listing, role: int) -> bool:
    """Whether the two sort the images alike, even if one has numbers where the other has names."""
    pairs = name_pairs(listing, folders, role)
    theirs = {other for _, other in pairs}
    return bool(pairs) and _is_one_to_one(pairs) and not any(own != other and own in theirs for own, other in pairs)


def _is_one_to_one(pairs: Collection[tuple[str, str]]) -> bool:
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def _why_not_table(table: TextTable, listing: Listing) -> Note:
    if table.holds_confidences and not table.missing:
        return WARNING, "it has a confidence column, so it is taken for a model's predictions"
    if listing.is_from_folders and not _tells_more(table, set(listing.class_sizes())):
        return INFO, "it holds no other labels than the folders"
    if not table.missing:
        return DOUBT, "the labels come from elsewhere. To use it, make it data.root"
    if listing.is_from_folders or (table.naming and len(table.names) > 1):
        return DOUBT, table.question()
    key = shlex.quote(f"data.legend={table.path.relative_to(listing.root)}")
    is_legend = any("name" in heading for heading in table.headings)
    return INFO, "it gives no image a label" + is_legend * f". If it gives the labels their names, add {key}"


def _tells_more(table: TextTable, classes: set[str]) -> bool:
    """Whether a column may sort the images into groups that are not their folders."""
    if len(table.names) == 1:
        return " " in "".join(table.cells(0)) if table.naming else _is_one_for_each(table.survey, table.length)
    rows = []
    with suppress(UserError):
        every = islice(table.rows(), 0, None, 1 + table.length // MOST_ROWS)
        rows = [[cell.strip() for cell in row] for _, row in every if len(row) >= len(table.names)]
    if not (columns := list(zip(*rows, strict=False))[: len(table.names)]):
        is_failed_export = not table.names and LIKE_LABELS.search(table.path.name)
        return bool(is_failed_export) or table.describes_images or not table.missing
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
        return not table.missing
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
    return any(len(pairs) > 1 and _is_one_to_one(pairs) for pairs in pairings)


def _why_not_other(name: str) -> Note:
    """For a file that is not looked into."""
    is_like_labels = LIKE_LABELS.search(name) and (name.endswith(OTHERS) or "." not in name)
    level = DOUBT if is_like_labels or name.endswith(".parquet") else WARNING
    return level, "to use it, make it data.root" if name.endswith(PACKED) else f"fastdg did not open it. {AS_CSV}"


def _why_not_text(path: Path, survey: Survey, listing: Listing) -> Note:
    name, size = path.name.lower(), path.stat().st_size
    if name.endswith(SPREADSHEETS):
        is_doubt = LIKE_LABELS.search(name) or name.endswith(".xls") or _names_images(survey, _cells_of(path))
        return DOUBT if is_doubt else INFO, f"fastdg reads no spreadsheets. {AS_CSV}"
    lines = [line.strip() for line in survey.texts.first_lines(path) if line.strip()]
    is_whole = not lines or size <= SAMPLED
    if not name.endswith(LISTS):
        is_doubt = not is_whole or _names_images(survey, " ".join(lines))
        return DOUBT if is_doubt else INFO, f"fastdg reads no JSON, XML or YAML. {AS_CSV}"

    length = len(lines) if is_whole else len(lines) * size / sum(map(len, lines))
    rows = [re.findall(r"[^\s,;]+", re.sub(rf"(?i)^.*?(?={IMAGE})", "image", line)) for line in lines[:200]]
    named = [row for row in rows if any(survey.names_an_image(cell.strip("\"'")) for cell in row)]
    if 2 * len(named) <= len(rows):
        return DOUBT if _is_one_for_each(survey, length) else INFO, f"it names no image. {AS_CSV}"
    if all(len(row) == 5 and "".join(row[1:]).replace(".", "").isdigit() for row in named):
        return INFO, "it has four numbers for each image, as a box has, and no label"
    why = f"it lists images, but is not one of the lists that are read by their names. {AS_CSV}"
    if length < COVERING * survey.total or not any(re.search(r"[\s,;]", line) for line in lines):
        return WARNING, why
    with suppress(UserError):
        if listing.is_from_folders and agree(read_lists(survey, [path]), listing, CLASS):
            return INFO, "it says what the folders say"
    return DOUBT, why


def _names_images(survey: Survey, text: str) -> bool:
    named = list(filter(survey.names_an_image, set(re.findall(r"[^\s\"'<>,:\[\]{}]+", text))))
    return sum(not word.isdigit() for word in named) > 2 or 2 * len(named) > survey.total


def _is_one_for_each(survey: Survey, lines: float) -> bool:
    return 0.8 * survey.total < lines < 1.25 * survey.total


def _cells_of(sheet: Path) -> str:
    """The first of a spreadsheet's texts, which Excel and LibreOffice keep in a zip archive."""
    with suppress(Exception), zipfile.ZipFile(sheet) as zipped:  # a damaged archive raises many kinds
        names = [name for name in zipped.namelist() if name.endswith(SHEET_TEXTS)]
        return " ".join(zipped.open(name).read(SAMPLED).decode(errors="ignore") for name in names[:2])
    return ""
