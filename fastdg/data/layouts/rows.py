"""Adds the rows of any kind of table to a listing."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path

from fastdg.common.errors import UserError, listed
from fastdg.config.names import NULL
from fastdg.data.label_sets import NO_CLASS
from fastdg.data.layouts.columns import Table
from fastdg.data.layouts.labels import SEVERAL, as_answer, meanings, whole_number
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.locating import locator
from fastdg.data.layouts.parts import PARTS, SplitPart

FIELD = re.compile(r"\{([^{}]+)\}")  # in a table's pattern
LIKE_PRESENCE = re.compile(r"confidence|presen[tc]|exists|answer|^(is)?positive$|^value$|^haslabel$")

Cells = tuple[str, ...]  # those of a row that say where its image belongs


def add_rows(listing: Listing, table: Table, domain: str, part: SplitPart, bases: Sequence[Path] = ()) -> None:
    """`domain` and `part` count where there is no column for them. Several labels are left to `gather_labels`.

    The paths may count from any of `bases`. Without those, they are the absolute paths of copies.
    """
    config, columns = listing.config, table.columns
    if "present" in columns and table.one_hot:
        raise UserError(f"{table.path} has a column for each class, so data.columns.present has no use. Remove it.")
    roles = [role for role in columns if role not in ("path", "present")]
    flagged = [columns["present"]] if "present" in columns else table.one_hot
    by_cells, lines = _read_rows(table, [*map(columns.__getitem__, roles), *flagged])
    if not (table.one_hot or "present" in table.chosen):
        paths = [path for some in by_cells.values() for path in some] if config.multilabel else []
        listing.doubts += _denials(table, repeats_images=len(set(paths)) < len(paths))
    gives = meanings((cell for cells in by_cells for cell in cells[len(roles) : -1]), config.uncertain, table.path)
    first, column = table.where(min(lines.values())), table.names[columns["path"]]
    locate = locator(table.survey, table.path, bases, by_cells.values(), first, column=column) if bases else None
    for cells, paths in by_cells.items():
        source, flags = table.where(lines[cells]), cells[len(roles) : -1]
        values = {role: whole_number(cell.strip()) for role, cell in zip(roles, cells, strict=False)}
        own_part = _part(listing, values["split"], source) if "split" in values else part
        if own_part is None:
            continue
        if odd := [cell for cell in flags if cell not in gives]:
            raise UserError(f"{source}: a column of flags holds '{odd[0]}', and must hold 0 or 1.")
        label = _label(table, values["label"], [gives[cell] for cell in flags], source, config.multilabel)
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


def _part(listing: Listing, name: str, source: str) -> SplitPart | None:
    """For a cell of the split's column. None leaves the row out."""
    listing.split_names.add(name)
    if (given := (listing.config.parts or {}).get(name)) == NULL:
        return None
    usual = given or re.sub(r"^(id|ood)[-_ ]", "", name.lower())  # as WILDS has `id_val`
    if name and usual not in PARTS:
        key = shlex.quote(f"data.parts.{name}=train")
        raise UserError(
            f"{source}: the split is '{name}'. Say which part that is, as in {key}. It may be train, val, test, "
            "or null to leave those rows out. To ignore the column, set data.columns.split=null."
        )
    return PARTS.get(usual, SplitPart.NONE)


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
    if not (multilabel or table.delimiter) and cell.startswith(("[", "{")):
        raise UserError(f"{source}: the label is {cell[:40]}, and must be one name or number. {SEVERAL}")
    return _checked("label", cell or (NO_CLASS if multilabel else ""), source)


def _checked(role: str, name: str, source: str) -> str:
    if not name:
        raise UserError(f"{source}: the {role} is empty. Fill it in, or remove the row.")
    if re.search(r"[\x00-\x1f]", name):
        raise UserError(f"{source}: the {role} {name!r} has a control character in it.")
    return name


def _denials(table: Table, repeats_images: bool) -> Iterator[str]:
    """A column of flags may say that a row's class is absent: by its name, or if an image's rows differ in it."""
    path = table.columns["path"]
    for at, name in enumerate(table.names):
        is_named, flags = LIKE_PRESENCE.search(table.headings[at]), list(map(as_answer, table.cells(at)))
        if at not in table.columns.values() and (is_named or repeats_images) and 2 * flags.count(None) < len(flags):
            images: dict[int | None, set[str]] = defaultdict(set)
            for _, row in table.rows():
                if len(row) > max(at, path) and row[path].strip():
                    images[as_answer(row[at])].add(row[path])
            if (denied := images[0] | images[-1]) and (is_named or denied & images[1]):
                yield (
                    f"{table.path}: the column '{name}' may say that an image does not have its row's class. If so, "
                    f"set {shlex.quote(f'data.columns.present={name}')}. If not, set data.columns.present=null."
                )


def _read_rows(table: Table, wanted: list[int]) -> tuple[dict[Cells, list[str]], dict[Cells, int]]:
    """The paths by their cells in these columns, and the first row that has those cells."""
    by_cells: dict[Cells, list[str]] = defaultdict(list)
    lines: dict[Cells, int] = {}
    at = table.columns["path"]
    fields = {name: table.names.index(name) for name in FIELD.findall(table.pattern)}
    cells_of = itemgetter(*wanted, wanted[0])  # one more, so that it is always a tuple

    def put_together(row: list[str]) -> str:
        return FIELD.sub(lambda match: row[fields[match[1]]].strip(), table.pattern)

    for line, row in table.whole_rows(max(at, *wanted, *fields.values()) + 1):
        if (file := row[at].strip()) and file != table.names[at]:  # joined files repeat their header
            cells, file = cells_of(row), put_together(row) if fields else file
            if "\n" in file or "\0" in file or (cells not in lines and "\n" in "".join(cells).strip()):
                raise UserError(f"{table.where(line)}: a cell runs over the end of the line. Is a quote left open?")
            by_cells[cells].append(file)
            lines.setdefault(cells, line)
        elif not file and "".join(row).strip() and not row[0].startswith("#"):
            raise UserError(f"{table.where(line)}: the path is empty.")
    if not by_cells:
        raise UserError(f"{table.path} has no row below its header, which is line {table.line}.")
    return by_cells, lines
