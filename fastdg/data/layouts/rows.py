"""Adds rows to a listing. A table, a parquet file and a shard differ only in where their rows come from."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from fastdg.common.errors import UserError, listed
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.label_sets import NO_CLASS
from fastdg.data.layouts.columns import column_of, simplified, whole_number
from fastdg.data.layouts.flags import as_digit, as_flag, meanings
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.locating import Locate
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.layouts.table_header import FIELD, Table

ROWS_PER_ADVANCE = 10_000
SEVERAL = "If an image may have any number of classes, set data.multilabel=true."
LIKE_PRESENCE = re.compile(r"confidence|presen[tc]|exists|answer|^(is)?positive$|^value$|^haslabel$")

Cells = tuple[str, ...]  # those of a row that say where its image belongs


class Rows(NamedTuple):
    table: Table
    each: Callable[[], Iterable[tuple[int, list[str]]]]  # every row, with its number
    where: Callable[[int], str]  # the file and the row of that number, for a message
    locator: Callable[[Iterable[list[str]], str], Locate] | None = None  # None if the paths are those of copies


def add_rows(listing: Listing, rows: Rows, config: DataConfig, domain: str, part: SplitPart) -> None:
    """`domain` and `part` count where there is no column for them. Several labels are left to `gather_labels`."""
    table = rows.table
    if "present" in table.columns and table.one_hot:
        raise UserError(f"{table.path} has a column for each class, so data.columns.present has no use. Remove it.")
    roles = [role for role in table.columns if role not in ("path", "label", "present")]
    by_cells, lines = _read_rows(rows, roles)
    if not by_cells:
        raise UserError(f"{table.path} has no row below its header, which is line {table.line}.")
    if not (table.one_hot or "present" in (config.columns or ())):
        paths = [path for some in by_cells.values() for path in some] if config.multilabel else []
        listing.doubts += _denials(rows, repeats_images=len(set(paths)) < len(paths))
    first_flag = len(roles) + (not table.one_hot)
    gives = meanings((cell for cells in by_cells for cell in cells[first_flag:-1]), config.uncertain, str(table.path))
    locate = rows.locator(by_cells.values(), rows.where(min(lines.values()))) if rows.locator else None
    for cells, paths in by_cells.items():
        source = rows.where(lines[cells])
        values = {role: whole_number(cell.strip()) for role, cell in zip(roles, cells, strict=False)}
        own_part = listing.part_named(values["split"], config.parts, source) if "split" in values else part
        if own_part is None:
            continue
        if odd := [cell for cell in cells[first_flag:-1] if cell not in gives]:
            raise UserError(f"{source}: a column of flags holds '{odd[0]}', and must hold 0 or 1.")
        label = _label(table, cells[-1], [gives[cell] for cell in cells[first_flag:-1]], source, config.multilabel)
        if label is None:
            continue
        if listing.containers:  # a file's name gives the part of a row that has none
            own_part = own_part or part
        place = _checked("domain", values.get("domain", domain), source), label, own_part
        located = locate(paths, place) if locate else paths
        listing.paths[place] += located
        if values.get("group"):
            listing.group_of |= dict.fromkeys(located, values["group"])
        paths.clear()


def _label(table: Table, cell: str, flags: list[bool | None], source: str, multilabel: bool) -> str | None:
    """None leaves the row out."""
    if None in flags:
        return None
    if table.one_hot:
        names = [table.names[at] for at, flag in zip(table.one_hot, flags, strict=True) if flag]
        if not multilabel and len(names) != 1:
            marked = listed(names, " and ") or "none"
            raise UserError(f"{source}: an image needs one class, and this row marks {marked}. {SEVERAL}")
        return json.dumps(names) if multilabel else names[0]
    if not all(flags):
        return NO_CLASS if multilabel else None
    label = whole_number(cell.strip())
    if not (multilabel or table.delimiter) and label.startswith(("[", "{")):
        raise UserError(f"{source}: the label is {label[:40]}, and must be one name or number. {SEVERAL}")
    return _checked("label", label or (NO_CLASS if multilabel else ""), source)


def _checked(role: str, name: str, source: str) -> str:
    if not name:
        raise UserError(f"{source}: the {role} is empty. Fill it in, or remove the row.")
    if re.search(r"[\x00-\x1f]", name):
        raise UserError(f"{source}: the {role} {name!r} has a control character in it.")
    return name


def _denials(rows: Rows, repeats_images: bool) -> Iterator[str]:
    """A column of flags may say that a row's class is absent: by its name, or if an image's rows differ in it."""
    table = rows.table
    for at, name in enumerate(table.names):
        is_named = LIKE_PRESENCE.search(simplified(name))
        if at in table.columns.values() or not (is_named or repeats_images):
            continue
        flags = [as_flag(as_digit(cell)) for cell in column_of(table.sample, at)]
        if 2 * flags.count(None) < len(flags):
            images: dict[int | None, set[str]] = defaultdict(set)
            for _, row in rows.each():
                if len(row) > max(at, table.columns["path"]) and row[table.columns["path"]].strip():
                    images[as_flag(as_digit(row[at]))].add(row[table.columns["path"]])
            if (denied := images[0] | images[-1]) and (is_named or denied & images[1]):
                yield (
                    f"{table.path}: the column '{name}' may say that an image does not have its row's class. If so, "
                    f"set {shlex.quote(f'data.columns.present={name}')}. If not, set data.columns.present=null."
                )


def _read_rows(rows: Rows, roles: list[str]) -> tuple[dict[Cells, list[str]], dict[Cells, int]]:
    """The paths by their cells, and the first row that has those: of `roles`, the label, any flags and the label."""
    table = rows.table
    by_cells: dict[Cells, list[str]] = defaultdict(list)
    lines: dict[Cells, int] = {}
    at = table.columns["path"]
    label = table.one_hot or [table.columns[role] for role in ("label", "present") if role in table.columns]
    fields = {name: table.names.index(name) for name in FIELD.findall(table.pattern)}
    width = max(number for number, name in enumerate(table.names, 1) if name)
    needed = max(*table.columns.values(), *label, *fields.values()) + 1
    cells_of = itemgetter(*[*(table.columns[role] for role in roles), *label, label[0]])  # always a tuple

    def refuse(cause: str) -> UserError:
        return UserError(f"{rows.where(line)}: {cause}")

    def put_together(row: list[str]) -> str:
        return FIELD.sub(lambda match: row[fields[match[1]]].strip(), table.pattern)

    with tracked(f"reading {table.path.name}", unit="rows") as advance:
        for line, row in rows.each():
            file = row[at].strip() if len(row) >= needed else ""
            if len(row) > width and "".join(row[width:]).strip():
                raise refuse(
                    f"it has {len(row)} cells and the header {width}. Put quotes around a '{table.delimiter}'."
                )
            if file and file != table.names[at]:  # joined files repeat their header
                cells, file = cells_of(row), put_together(row) if fields else file
                if "\n" in file or "\0" in file or (cells not in lines and "\n" in "".join(cells).strip()):
                    raise refuse("a cell runs over the end of the line. Is a quote left open?")
                by_cells[cells].append(file)
                lines.setdefault(cells, line)
            elif not file and "".join(row).strip() and not row[0].startswith("#"):
                if len(row) < needed:
                    raise refuse(f"it has {len(row)} cells and the header {width}.")
                raise refuse("the path is empty.")
            if line % ROWS_PER_ADVANCE == 0:
                advance(ROWS_PER_ADVANCE)
    return by_cells, lines
