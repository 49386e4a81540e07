"""What CSVs, JSON Lines, parquet files and shards have in common: rows of cells, and which column holds what."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.config.names import NULL
from fastdg.data.layouts.labels import as_flag
from fastdg.data.layouts.parts import names_a_part
from fastdg.data.layouts.survey import Survey

# In order of preference, without case or punctuation.
NAMES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"),
    "label": ("classname", "labelname", "label", "class", "category"),
    "domain": ("domain", "domainname", "environment", "env", "site", "camera"),
    "split": ("split", "subset", "part"),
    "group": (),
    "present": (),
}
SAMPLED_ROWS, ROWS_PER_ADVANCE = 200, 10_000
MOST_COLUMNS, MOST_VALUES, LONGEST_VALUE = 20, 3, 40  # in a message

Row = list[str]


class Table(ABC):
    line = 0  # the header's, if it has one
    delimiter = ""
    pattern = ""  # such as "{patient}/{id}.png", if the path is put together from columns

    def __init__(self, survey: Survey, path: Path, names: Row, sample: list[Row], chosen: Mapping[str, str]) -> None:
        """`sample` is the first rows, and `chosen` is as `data.columns`."""
        self.survey, self.path, self.names, self.sample, self.chosen = survey, path, names, sample, chosen
        self.headings = list(map(simplified, names))
        self.columns = find_columns(names, chosen)  # by role. Where a role has several, this is the first
        self.one_hot: list[int] = []  # a column for each class

    @abstractmethod
    def rows(self) -> Iterable[tuple[int, Row]]:
        """Every row, with its number."""

    def where(self, number: int) -> str:
        """The file and the row of that number, for a message."""
        return f"{self.path}, line {number}"

    def whole_rows(self, needed: int) -> Iterator[tuple[int, Row]]:
        """Those with at least so many cells, and none beyond the header's. Any other must be blank or a comment."""
        width = max(number for number, name in enumerate(self.names, 1) if name)
        with tracked(f"reading {self.path.name}", unit="rows") as advance:
            for line, row in self.rows():
                if len(row) >= needed and (len(row) <= width or not "".join(row[width:]).strip()):
                    yield line, row
                elif len(row) > width or ("".join(row).strip() and not row[0].startswith("#")):
                    cure = f" Put quotes around a '{self.delimiter}'." if len(row) > width else ""
                    raise UserError(f"{self.where(line)}: it has {len(row)} cells and the header {width}.{cure}")
                if line % ROWS_PER_ADVANCE == 0:
                    advance(ROWS_PER_ADVANCE)

    @property
    def missing(self) -> list[str]:
        """The roles that need a column and have none."""
        wanted = ["path", "label", *(role for role, name in self.chosen.items() if name != NULL)]
        return [role for role in dict.fromkeys(wanted) if role not in self.columns]

    def cells(self, at: int) -> list[str]:
        """Those of a column of the sample that are not empty."""
        return [row[at].strip() for row in self.sample if at < len(row) and row[at].strip()]

    def is_numeric(self, at: int) -> bool:
        return all(re.fullmatch(r"[-+.,\d]+", cell) for cell in self.cells(at))

    def repeats_values(self, at: int) -> bool:
        """As a column of labels does."""
        return 2 * len(set(self.cells(at))) <= len(self.cells(at))

    def require_columns(self, source: object) -> None:
        if self.missing:
            raise UserError(f"{source}: {self.question()}.")
        for at in self.columns.values():
            if self.headings.count(self.headings[at]) > 1:
                raise UserError(f"{source}: two columns are called '{self.names[at]}'. Rename one.")

    def question(self, guess: str = "") -> str:
        """For a table that lacks a column: what it has, with a few values, and the keys to type."""

        def with_values(at: int) -> str:
            few = [repr(value[:LONGEST_VALUE]) for value in dict.fromkeys(self.cells(at))][:MOST_VALUES]
            return repr(self.names[at][:LONGEST_VALUE]) + (f" ({', '.join(few)})" if few else "")

        wanted = " or ".join(f"'{self.chosen[r]}'" if r in self.chosen else f"for the {r}" for r in self.missing)
        shown = [with_values(at) for at, name in enumerate(self.names[:MOST_COLUMNS]) if name]
        if len(self.names) > MOST_COLUMNS:
            shown.append(f"{len(self.names) - MOST_COLUMNS:,} more")
        keys = " ".join(f"data.columns.{role}=NAME" for role in self.missing)
        text = f"there is no column {wanted} among {', '.join(shown) or 'none'}. Choose with {keys}{guess}"
        for multilabel, key in ((False, ""), (True, " data.multilabel=true")):
            if "label" not in self.columns and self._class_columns({"label": NULL}, multilabel):
                return f"{text}. If the columns of 0 and 1 are the classes, set data.columns.label=null{key}"
        return text

    def find_class_columns(self) -> None:
        """For a table with no column of labels. A rare class's column may be blank for long, so every row counts."""
        if "label" in self.columns or self.chosen.get("label", NULL) != NULL:
            return
        blank = {at for at, name in enumerate(self.names) if name and not self.cells(at)}
        with suppress(UserError):  # it is reported, with its line, if the table is read
            for _, row in self.rows() if blank else ():
                if filled := {at for at in blank if at < len(row) and row[at].strip() not in ("", self.names[at])}:
                    self.sample.append(row)
                    blank -= filled
        if classes := self._class_columns(self.chosen, self.survey.config.multilabel):
            self.columns = {role: at for role, at in self.columns.items() if at not in classes} | {"label": classes[0]}
            self.one_hot = classes

    def _class_columns(self, chosen: Mapping[str, str], multilabel: bool) -> list[int]:
        """Columns of 0 and 1, of which a row has one set. A class may be called `camera`, so those names are tried too.

        With `multilabel` a row may have any number set, so nothing could show that such a column is a class.
        """
        taken = [at for role, at in self.columns.items() if role == "path" or role in chosen or multilabel]
        taken += [at for at, name in enumerate(self.names) if multilabel and names_a_part(name)]
        cells = {at: list(map(as_flag, self.cells(at))) for at in range(len(self.names)) if at not in taken}
        binary = [at for at, flags in cells.items() if flags and None not in flags]
        mostly_binary = [at for at, flags in cells.items() if 2 * flags.count(None) < len(flags)]  # to name a slip
        tried = [binary, [at for at in binary if at not in self.columns.values()], mostly_binary]
        for classes in tried[-1:] if multilabel else tried:
            ones = [sum(as_flag(row[at]) == 1 for at in classes if at < len(row)) for row in self.sample]
            are_parts = all(names_a_part(self.names[at]) for at in classes)  # as `is_train` and `is_test` are
            if len(classes) > 1 and (multilabel or ones.count(1) > 0.9 * len(ones)) and not are_parts:
                others = [at for at, flags in cells.items() if flags and at not in (*classes, *self.columns.values())]
                has_rival = any(self.repeats_values(at) and not self.is_numeric(at) for at in others)
                return [] if has_rival and "label" not in chosen else classes  # that one may be the label
        return []


def simplified(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def find_columns(header: Sequence[str], chosen: Mapping[str, str]) -> dict[str, int]:
    """The position of each role that has a column."""
    headings = list(map(simplified, header))
    taken = set(map(simplified, chosen.values()))
    found = {}
    for role, usual in NAMES.items():
        names = [simplified(chosen[role])] if role in chosen else [name for name in usual if name not in taken]
        if name := next((name for name in names if name in headings), None):
            found[role] = headings.index(name)
    return found


def as_cell(value: Any) -> str:
    """A JSON value, as a CSV would have it."""
    if value is None or value != value:  # NaN
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)
