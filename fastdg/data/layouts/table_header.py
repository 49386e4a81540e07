"""What a table is, from its first lines: a CSV, TSV or JSON Lines file, and which of its columns hold what."""

import csv
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from fastdg.common.errors import UserError
from fastdg.common.text import Texts, parse_json
from fastdg.config.names import NULL
from fastdg.data.layouts.annotations import TITLE_LINES
from fastdg.data.layouts.columns import ask_for, column_of, find_columns, missing_roles, refuse_twins, simplified
from fastdg.data.layouts.flags import as_flag
from fastdg.data.layouts.parts import names_a_part
from fastdg.data.layouts.survey import Survey

DELIMITED, JSON_LINES = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson")
DELIMITERS = ",;\t|"
ID_NAMES = ("imageid", "imagename", "imgid", "imgname", "id")  # the path's column, if its cells do name images
FIELD = re.compile(r"\{([^{}]+)\}")  # in a path that is put together from columns
SAMPLED_ROWS = 200


@dataclass(frozen=True)
class Table:
    path: Path
    line: int  # the header's. JSON Lines have none, and 0
    delimiter: str
    names: list[str]
    columns: dict[str, int]  # by role. With `one_hot` or `pattern`, the label's or the path's is the first of several
    sample: list[list[str]] = field(default_factory=list)
    length: int = 0  # about how many rows it has
    one_hot: list[int] = field(default_factory=list)  # a column for each class
    pattern: str = ""  # such as "{patient}/{id}.png"
    is_guessed: bool = False  # whether the cells, and not the names, showed what a column is

    def rows(self, texts: Texts) -> Iterator[tuple[int, list[str]]]:
        """Each row of the file, with the line on which it begins."""
        with texts.open(self.path) as text:
            yield from _csv_rows(self, text) if self.delimiter else _json_rows(self, text)

    @property
    def holds_confidences(self) -> bool:
        return "confidence" in map(simplified, self.names)

    def values(self, role: str) -> list[str]:
        return column_of(self.sample, self.columns[role])

    def naming_images(self, survey: Survey) -> list[int]:
        """The columns in which most cells name an image, and mostly another one. Plain numbers come last."""
        found = []
        for position in range(len(self.names)):
            cells = column_of(self.sample, position)
            if 2 * sum(map(survey.names_an_image, set(cells))) > len(cells):
                found.append(position)
        return sorted(found, key=self.is_numeric)

    def is_numeric(self, position: int) -> bool:
        return all(re.fullmatch(r"[-+.,\d]+", cell) for cell in column_of(self.sample, position))

    def repeats_values(self, position: int) -> bool:
        """As a column of labels does."""
        cells = column_of(self.sample, position)
        return 2 * len(set(cells)) <= len(cells)

    def describes(self, survey: Survey) -> bool:
        """Whether it seems to have a row for each image, even if no cell is an image's name."""
        return bool(self.naming_images(survey)) or (len(self.names) > 1 and 2 * self.length >= survey.total > 0)

    def question(self, survey: Survey, chosen: Mapping[str, str]) -> str:
        """For a table that lacks a column: what it has, and the keys to type."""
        missing = missing_roles(self.columns, chosen)
        text = ask_for(missing, self.names, chosen, self.sample)
        naming = self.naming_images(survey)
        free = [at for at, name in enumerate(self.names) if name and at not in (*self.columns.values(), *naming)]
        likely = {"path": naming[:1], "label": free if len(free) == 1 and self.repeats_values(free[0]) else []}
        keys = [f"data.columns.{role}={self.names[at]}" for role in missing for at in likely.get(role, ())]
        if any(survey.names_an_image(self.names[at]) for at in naming):
            return f"{text}. The first row must name the columns, and here it is about an image"
        if keys:
            text += f", perhaps {shlex.join(keys)}"
        if "path" in missing and not naming:
            text += ". A path can be put together from columns, as in data.columns.path='{folder}/{id}.png'"
        return f"{text}{self.class_columns_hint()}. The first row must name the columns"

    def class_columns_hint(self) -> str:
        for multilabel, key in ((False, ""), (True, " data.multilabel=true")):
            if "label" not in self.columns and _with_one_hot(self, {"label": NULL}, multilabel).one_hot:
                return f". If the columns of 0 and 1 are the classes, set data.columns.label=null{key}"
        return ""


def read_header(path: Path, chosen: Mapping[str, str], survey: Survey, multilabel: bool = False) -> Table:
    """`chosen` is `data.columns`."""
    lines = survey.texts.first_lines(path)
    table = _json_header(path, lines, chosen) if path.suffix.lower() in JSON_LINES else _csv_header(path, lines, chosen)
    length = len(lines) * path.stat().st_size // max(1, sum(map(len, lines)))
    table = _with_pattern(replace(table, length=length - table.line), chosen.get("path", ""))
    table = with_class_columns(table, (row for _, row in table.rows(survey.texts)), chosen, multilabel)
    ids = [at for name in ID_NAMES for at, heading in enumerate(table.names) if simplified(heading) == name]
    if ids and "path" not in (*table.columns, *chosen):
        # Rows are often numbered as the images are, and yet another column says which image each one is about.
        naming = table.naming_images(survey)
        if naming and naming[0] in ids and (len(naming) == 1 or not table.is_numeric(naming[0])):
            table = replace(table, columns={"path": naming[0], **table.columns}, is_guessed=True)
    return table


def packed_table(
    path: Path, names: list[str], rows: list[list[str]], chosen: Mapping[str, str], multilabel: bool
) -> Table:
    """The columns of a parquet file or a shard."""
    table = Table(path, 0, "", names, find_columns(names, chosen), rows[:SAMPLED_ROWS])
    table = with_class_columns(table, rows, chosen, multilabel)
    if missing := missing_roles(table.columns, chosen):
        raise UserError(f"{path}: {ask_for(missing, names, chosen, table.sample)}{table.class_columns_hint()}.")
    refuse_twins(names, table.columns, str(path))
    return table


def header_with(path: Path, wanted: Sequence[str], texts: Texts) -> tuple[Table, list[int | None]]:
    """For a CSV whose columns are known beforehand: its header, and the position of each of those that it has."""
    table = _csv_header(path, texts.first_lines(path), {"path": wanted[0], "label": wanted[1]})
    headings = list(map(simplified, table.names))
    return table, [headings.index(name) if name in headings else None for name in map(simplified, wanted)]


def as_cell(value: Any) -> str:
    """A JSON value, as a CSV would have it."""
    if value is None or value != value:  # NaN
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)


def with_class_columns(table: Table, rows: Iterable[list[str]], chosen: Mapping[str, str], multilabel: bool) -> Table:
    """For a table with no column of labels. A rare class's column may be blank for long, so `rows` are searched."""
    if "label" in table.columns or chosen.get("label", NULL) != NULL:
        return table
    blank = {at for at, name in enumerate(table.names) if name and not column_of(table.sample, at)}
    later = []
    with suppress(UserError):  # it is reported, with its line, if the table is read
        for row in rows if blank else ():
            if filled := {at for at in blank if at < len(row) and row[at].strip() not in ("", table.names[at])}:
                later.append(row)
                blank -= filled
    return _with_one_hot(replace(table, sample=table.sample + later), chosen, multilabel)


def _csv_header(path: Path, lines: list[str], chosen: Mapping[str, str]) -> Table:
    """The line and the delimiter that give the most known columns, or else the most columns."""
    headers = [Table(path, 1, ",", [], {})]
    for number, line in enumerate(lines[:TITLE_LINES], 1):
        for delimiter in DELIMITERS:
            names = [name.strip() for name in next(_rows([line], delimiter), [])]
            headers.append(Table(path, number, delimiter, names, find_columns(names, chosen)))
    best = max(headers, key=lambda header: (len(header.columns), sum(map(bool, header.names))))
    rows = _rows(lines[best.line : best.line + SAMPLED_ROWS], best.delimiter)
    return replace(best, sample=[row for row in rows if "".join(row).strip()])


def _rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # it is reported, with its line, if the table is read
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _csv_rows(table: Table, text: TextIO) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(text, table.line, None), delimiter=table.delimiter, skipinitialspace=True, strict=True)
    line = table.line + 1
    try:
        for row in reader:
            yield line, row
            line = table.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{table.path}, line {line}: {error}. Is a quote left open?") from None


def _json_rows(table: Table, text: TextIO) -> Iterator[tuple[int, list[str]]]:
    for line, content in enumerate(text, 1):
        if content.strip():
            try:
                record = parse_json(content)
                yield line, [as_cell(record.get(name)) for name in table.names]
            except (ValueError, AttributeError):
                raise UserError(f"{table.path}, line {line}: this is not one JSON object.") from None


def _json_header(path: Path, lines: list[str], chosen: Mapping[str, str]) -> Table:
    records = []
    for line in lines[:SAMPLED_ROWS]:
        with suppress(ValueError):
            if isinstance(record := parse_json(line), dict):
                records.append(record)
    names = list(dict.fromkeys(name for record in records for name in record))
    sample = [[as_cell(record.get(name)) for name in names] for record in records]
    return Table(path, 0, "", names, find_columns(names, chosen), sample)


def _with_pattern(table: Table, pattern: str) -> Table:
    fields = FIELD.findall(pattern)
    if not fields or pattern in table.names or not set(fields) <= set(table.names):
        return table
    return replace(table, columns=table.columns | {"path": table.names.index(fields[0])}, pattern=pattern)


def _with_one_hot(table: Table, chosen: Mapping[str, str], multilabel: bool = False) -> Table:
    """Columns of 0 and 1, of which a row has one set. A class may be called `camera`, so those names are tried too.

    With `multilabel` a row may have any number set, so nothing could show that such a column is a class.
    """
    taken = [at for role, at in table.columns.items() if role == "path" or role in chosen or multilabel]
    if multilabel:
        taken += [at for at, name in enumerate(table.names) if names_a_part(name)]
    cells = {at: list(map(as_flag, column_of(table.sample, at))) for at in range(len(table.names)) if at not in taken}
    binary = [at for at, flags in cells.items() if flags and None not in flags]
    mostly_binary = [at for at, flags in cells.items() if 2 * flags.count(None) < len(flags)]  # so that a slip is named
    tried = [binary, [at for at in binary if at not in table.columns.values()], mostly_binary]
    for classes in tried[-1:] if multilabel else tried:
        ones = [sum(as_flag(row[at]) == 1 for at in classes if at < len(row)) for row in table.sample]
        are_parts = all(names_a_part(table.names[at]) for at in classes)  # as `is_train` and `is_test` are
        if len(classes) > 1 and (multilabel or ones.count(1) > 0.9 * len(ones)) and not are_parts:
            columns = {role: at for role, at in table.columns.items() if at not in classes}
            others = [at for at, flags in cells.items() if flags and at not in (*classes, *columns.values())]
            if "label" not in chosen and any(table.repeats_values(at) and not table.is_numeric(at) for at in others):
                break  # that one may be the label
            return replace(table, columns=columns | {"label": classes[0]}, one_hot=classes, is_guessed=True)
    return table
