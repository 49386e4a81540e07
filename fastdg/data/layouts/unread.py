"""Names every file that may hold labels and is not read, with the reason why not."""

import re
import shlex
import zipfile
import zlib
from collections import defaultdict
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from fastdg.common.errors import listed
from fastdg.common.text import SAMPLED
from fastdg.data.benchmarks import recognise
from fastdg.data.layouts.columns import missing_roles, simplified
from fastdg.data.layouts.evidence import COVERING, tells_more
from fastdg.data.layouts.label_files import (
    LIKE_LABELS,
    LISTS,
    MOST_OPENED,
    OTHERS,
    PACKED,
    SPREADSHEETS,
    TABLES,
    TREES,
    LabelFiles,
)
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.lists import IMAGE
from fastdg.data.layouts.table_header import SAMPLED_ROWS, Table

MOST_REASONS = 10
NO_LABELS = re.compile(r"readme|licen[cs](?!e.?plate)|copyright|credits|attribution|checksum|md5|sha\d", re.IGNORECASE)
AS_CSV = "If it holds the labels, save them as a CSV with the columns path and label"


class Concern(IntEnum):
    NONE = 0  # it holds no labels, or the same ones
    WARNING = 1
    DOUBT = 2  # it may well hold the true labels, so the folders are not simply taken for the classes


Reason = tuple[Concern, str]


class Unread:
    def __init__(self, files: LabelFiles) -> None:
        self.files, self.survey = files, files.survey
        self.reasons: dict[Path, Reason] = {}  # for the files that were tried, and put aside
        self.opened = [table.path for table in files.tables]

    def account_for(self, listing: Listing, layout_is_chosen: bool) -> None:
        """Adds a note for every file that the listing was not made from."""
        from_folders, classes = listing.is_from_folders, sorted(listing.class_sizes())
        benchmark = recognise(sorted({domain for domain, _, _ in listing.paths}))
        is_settled = layout_is_chosen or bool(benchmark and benchmark.classes == len(classes))
        used = {*listing.annotations, *listing.containers, listing.legend}
        tables = {table.path: table for table in self.files.tables}
        by_reason: dict[Reason, list[str]] = defaultdict(list)
        for file in self.files.paths:
            if (path := self.survey.root / file) not in used:
                if NO_LABELS.search(path.name):
                    reason = Concern.NONE, "by its name it holds no labels"
                elif path in tables:
                    reason = self.reasons.get(path) or self._why_not_table(tables[path], listing)
                else:
                    reason = self.reasons.get(path) or self._why_not(path, from_folders)
                by_reason[reason].append(file)
        if self.files.sidecars:
            concern = Concern.DOUBT if from_folders and self._covers(len(self.files.sidecars)) else Concern.NONE
            by_reason[concern, f"fastdg reads no file that goes with one image. {AS_CSV}"] = self.files.sidecars

        reasons = sorted(by_reason, key=lambda reason: -reason[0])
        if rest := reasons[MOST_REASONS:]:
            reasons[MOST_REASONS:] = [(rest[0][0], "these are too many to explain one by one")]
            by_reason[reasons[-1]] = [file for reason in rest for file in by_reason[reason]]
        for concern, why in reasons:
            files = by_reason[concern, why]
            verb = " is not read: " + why if len(files) == 1 else " are not read: " + re.sub("^it ", "each ", why)
            if concern == Concern.DOUBT and from_folders and listing.paths and not is_settled:
                cure = f"If the folders {listed(classes)} are the classes, say so with data.layout=folders"
                listing.doubts.append(f"{listed(files)}{verb}. {cure}.")
            else:
                (listing.warn if concern and not is_settled else listing.tell)(listed(files) + verb)

    def _why_not_table(self, table: Table, listing: Listing) -> Reason:
        from_folders = listing.is_from_folders
        if self.files.is_submission(table):
            return Concern.NONE, "by its name it holds a competition's answers, and no true labels"
        if table.holds_confidences and not missing_roles(table.columns, self.files.chosen):
            return Concern.WARNING, "it has a confidence column, so it is taken for a model's predictions"
        if from_folders and (tells := tells_more(table, self.survey, set(listing.class_sizes()))) is not None:
            if not tells:
                return Concern.NONE, "it holds no other labels than the folders"
            if missing_roles(table.columns, self.files.chosen):
                return Concern.DOUBT, table.question(self.survey, self.files.chosen)
        if not missing_roles(table.columns, self.files.chosen):
            where = "the folders" if from_folders else "other files"
            return Concern.DOUBT, f"the labels come from {where}. To use it, make it data.root"
        if len(table.names) == 1:
            if self._has_a_line_for_each(table.length) and not table.naming_images(self.survey):
                return Concern.DOUBT, f"it has a row for each image, but only one column. {AS_CSV}"
            if not any(" " in row[0].strip() for row in table.sample):
                return Concern.NONE, "it has only one column, so it gives no image a label"
        if table.naming_images(self.survey) or (from_folders and table.describes(self.survey)):
            return Concern.DOUBT, table.question(self.survey, self.files.chosen)
        if not from_folders and any("name" in simplified(name) for name in table.names):
            key = shlex.quote(f"data.legend={table.path.relative_to(self.survey.root)}")
            return Concern.NONE, f"it names no image. If it gives the labels their names, add {key}"
        return Concern.WARNING if from_folders else Concern.NONE, "it names no image"

    def _why_not(self, path: Path, from_folders: bool) -> Reason:
        name, concern = path.name.lower(), Concern.WARNING if from_folders else Concern.NONE
        if name.endswith(SPREADSHEETS):
            is_doubt = LIKE_LABELS.search(name) or name.endswith(".xls") or self._names_images(_cells_of(path))
            return Concern.DOUBT if is_doubt else Concern.NONE, f"fastdg reads no spreadsheets. {AS_CSV}"
        if name.endswith(PACKED):
            concern = Concern.DOUBT if from_folders and name.endswith(".parquet") else concern
            return concern, "it has no labelled images, or others are used. To use it, make it data.root"
        if not name.endswith((*TABLES, *LISTS, *TREES)):
            if from_folders and LIKE_LABELS.search(name) and (name.endswith(OTHERS) or "." not in name):
                concern = Concern.DOUBT
            return concern, f"fastdg does not read this format. {AS_CSV}"
        if len(self.opened) >= len(self.files.tables) + MOST_OPENED or name.endswith(TABLES):
            return Concern.WARNING, f"it cannot be opened, or comes after the first {MOST_OPENED:,} such files"
        self.opened.append(path)
        try:
            lines = (
                [line.strip() for line in self.survey.texts.first_lines(path) if line.strip()] if path.is_file() else []
            )
        except OSError as error:
            return Concern.WARNING, str(error.strerror)
        share = sum(map(len, lines)) / max(1, path.stat().st_size)  # of the file, that these lines are
        is_whole = not lines or path.stat().st_size <= SAMPLED
        if name.endswith(TREES):
            return self._why_not_tree(lines, is_whole)
        return self._why_not_list(lines[:SAMPLED_ROWS], len(lines) if is_whole else len(lines) / share)

    def _why_not_tree(self, lines: list[str], is_whole: bool) -> Reason:
        if self._names_images(" ".join(lines)) or not is_whole:
            return Concern.DOUBT, f"it may describe the images, but fastdg reads no JSON, XML or YAML. {AS_CSV}"
        return Concern.NONE, "it names no image"

    def _why_not_list(self, lines: list[str], length: float) -> Reason:
        rows = [re.findall(r"[^\s,;]+", re.sub(rf"(?i)^.*?(?={IMAGE})", "image", line)) for line in lines]
        named = [row for row in rows if any(map(self._is_name, row))]
        if 2 * len(named) <= len(rows):
            if self._has_a_line_for_each(length):
                return Concern.DOUBT, f"it has a line for each image, but names none. {AS_CSV}"
            return Concern.NONE, "it is no list of images"
        if all(len(row) == 5 and "".join(row[1:]).replace(".", "").isdigit() for row in named):
            return Concern.NONE, "it has four numbers for each image, as a box has, and no label"
        if all(len(line.split()) == 1 and len(row) == 1 for line, row in zip(lines, rows, strict=True)):
            return Concern.WARNING, "it lists images, but no labels"
        concern = Concern.DOUBT if self._covers(length) else Concern.WARNING
        return concern, f"it lists images, but is not one of the lists that are read by their names. {AS_CSV}"

    def _names_images(self, text: str) -> bool:
        named = [word for word in set(re.findall(r"[^\s\"'<>,:\[\]{}]+", text)) if self._is_name(word)]
        return sum(not word.isdigit() for word in named) > 2 or 2 * len(named) > self.survey.total

    def _covers(self, images: float) -> bool:
        return images >= COVERING * self.survey.total

    def _has_a_line_for_each(self, lines: float) -> bool:
        return 0.8 * self.survey.total < lines < 1.25 * self.survey.total

    def _is_name(self, cell: str) -> bool:
        return self.survey.names_an_image(cell.strip("\"'"))


def _cells_of(spreadsheet: Path) -> str:
    """The first of its texts, which Excel and LibreOffice keep in a zip archive."""
    with (
        suppress(OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error),
        zipfile.ZipFile(spreadsheet) as zipped,
    ):
        names = [
            name for name in zipped.namelist() if name.endswith(("sharedStrings.xml", "sheet1.xml", "content.xml"))
        ]
        return " ".join(zipped.open(name).read(SAMPLED).decode(errors="ignore") for name in names[:2])
    return ""
