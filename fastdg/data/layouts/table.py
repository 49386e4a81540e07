"""A CSV, TSV or JSON Lines file with a row for each image."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TextIO

from fastdg.common.errors import UserError, listed
from fastdg.common.paths import user_path
from fastdg.common.text import open_text, parse_json
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.label_sets import joined, members, split_label
from fastdg.data.layouts.annotations import NAME, domain_and_part, folder_names
from fastdg.data.layouts.columns import check_columns, missing_roles, simplified, whole_number
from fastdg.data.layouts.listing import Listing, domains_by_folder
from fastdg.data.layouts.locating import locator, usual_bases
from fastdg.data.layouts.parts import SplitPart, part_in
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.table_header import FIELD, Table, as_cell, as_flag, header_with, read_header

log = logging.getLogger(__name__)

NO_VALUE = ("NA", "N/A", "#N/A", "NAN", "NULL", "-1")
ROWS_PER_ADVANCE = 10_000
SEVERAL = "If an image may have any number of classes, set data.multilabel=true."

Cells = tuple[str, ...]  # those of a row that say where its image belongs


def read_tables(survey: Survey, tables: list[Table], config: DataConfig) -> Listing:
    listing = Listing(survey.root, "table", [table.path for table in tables])
    for table, (domain, part) in zip(tables, _domains_and_parts(survey.root, listing.annotations), strict=True):
        _add_rows(listing, survey, table, config, domain, part)
    if not config.multilabel:
        _check_numbering(listing)
    if config.legend:
        _apply_legend(listing, survey, survey.root / user_path(config.legend), tables[0], config.multilabel)
    return listing


def read_columns(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The line and these cells of each row, for a published CSV whose columns are known beforehand."""
    table, found = header_with(path, columns)
    cure = "Put the table back as it was published"
    positions = {name: at for name, at in zip(columns, found, strict=True) if at is not None}
    if missing := [name for name in columns if name not in positions]:
        has = listed([name for name in table.names if name]) or "none"
        raise UserError(f"{path} lacks the columns {listed(missing)}. It has {has}. {cure}.")
    needed, width = max(positions.values()) + 1, len(table.names)
    with open_text(path, log) as text, tracked(f"reading {path.name}", unit="rows") as advance:
        for line, row in _rows(table, text):
            if "".join(row).strip():
                if len(row) < needed or "".join(row[width:]).strip():
                    raise UserError(f"{path}, line {line}: it has {len(row)} cells and the header {width}. {cure}.")
                yield line, {name: row[at].strip() for name, at in positions.items()}
            if line % ROWS_PER_ADVANCE == 0:
                advance(ROWS_PER_ADVANCE)


def _domains_and_parts(root: Path, paths: list[Path]) -> list[tuple[str, SplitPart]]:
    """What each table's folder or name says of its rows. That counts where it has no column for it."""
    if len({path.parent for path in paths}) == len(paths):
        domains = domains_by_folder(root, paths)
        return [(domains[path], part_in(path.parent.relative_to(root))) for path in paths]
    domains, parts = domains_by_folder(root, paths), [part_in(path.name) for path in paths]
    if not all(NAME.fullmatch(path.stem) for path in paths):
        if all(parts) and len(set(parts)) == len(parts):  # such as train_labels.csv and test_labels.csv
            return [(domains[path], part) for path, part in zip(paths, parts, strict=True)]
        raise UserError(
            f"{root} has several tables of images: {listed([str(path.relative_to(root)) for path in paths])}. "
            "Set data.root to one, or to read them all, name them <domain>_<part>.csv."
        )
    named = map(domain_and_part, paths)
    return [(domain or domains[path], part) for path, (domain, part) in zip(paths, named, strict=True)]


def _add_rows(listing: Listing, survey: Survey, table: Table, config: DataConfig, domain: str, part: SplitPart) -> None:
    path, root, chosen = table.path, survey.root, config.columns or {}
    header = f"{path}, line {max(1, table.line)}"
    if missing_roles(table.columns, chosen):
        open_text(path, log).close()  # a wrong guess at the encoding may be the cause
        raise UserError(f"{header}: {table.question(survey, chosen)}.")
    check_columns(table.names, table.columns, chosen, header)
    listing.tell(f"{path.relative_to(root)}: {_roles_in_words(table)}")
    roles = [role for role in table.columns if role not in ("path", "label")]
    by_cells, lines = _read_rows(table, roles)
    if not by_cells:
        raise UserError(f"{path} has no row below its header, which is line {table.line}.")

    bases = usual_bases(root, root / path.stem)
    if path.parent != root:
        bases = [path.parent, path.parent / "images", *bases]
    first_row, column = f"{path}, line {min(lines.values())}", table.names[table.columns["path"]]
    locate = locator(survey, path, bases, by_cells.values(), first_row, needed=True, column=column)
    doubted: set[tuple[str, str]] = set()
    for cells, paths in by_cells.items():
        source = f"{path}, line {lines[cells]}"
        values = {role: whole_number(cell.strip()) for role, cell in zip(roles, cells, strict=False)}
        own_part = listing.part_named(values["split"], config.parts, source) if "split" in values else part
        if own_part is None:
            continue
        values["label"] = _label(table, cells[len(roles) : -1], source, config)
        for role in ("label", "domain"):
            if role in values:
                _check_name(listing, role, values[role], source, doubted)
        place = values.get("domain", domain), values["label"], own_part
        located = locate(paths, place)
        listing.paths[place] += located
        if values.get("group"):
            listing.group_of |= dict.fromkeys(located, values["group"])
        paths.clear()


def _roles_in_words(table: Table) -> str:
    words = {role: f"column '{table.names[at]}'" for role, at in table.columns.items()}
    if table.pattern:
        words["path"] = f"'{table.pattern}'"
    if table.one_hot:
        words["label"] = f"whichever is 1 of the columns {listed([table.names[at] for at in table.one_hot])}"
    return ", ".join(f"the {role} is {what}" for role, what in words.items())


def _label(table: Table, cells: Cells, source: str, config: DataConfig) -> str:
    if config.multilabel and not table.one_hot:
        try:
            return joined(map(whole_number, split_label(cells[0].strip(), config.separator)))
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
    if not table.one_hot:
        label = whole_number(cells[0].strip())
        if not table.delimiter and label.startswith(("[", "{")):
            raise UserError(f"{source}: the label is {label[:40]}, and must be one name or number. {SEVERAL}")
        return label
    flags = [as_flag(cell) for cell in cells]
    if None in flags:
        raise UserError(f"{source}: a class's column holds '{cells[flags.index(None)]}', and must hold 0 or 1.")
    names = [table.names[at] for at, flag in zip(table.one_hot, flags, strict=True) if flag]
    if config.multilabel:
        return joined(names)
    if len(names) != 1:
        marked = listed(names, " and ") or "none"
        raise UserError(f"{source}: an image needs one class, and this row marks {marked}. {SEVERAL}")
    return names[0]


def _check_name(listing: Listing, role: str, name: str, source: str, doubted: set[tuple[str, str]]) -> None:
    """`doubted` collects the names that have been warned of, so that each gets one warning."""
    if not name:
        raise UserError(f"{source}: the {role} is empty. Fill it in, or remove the row.")
    if re.search(r"[\x00-\x1f]", name):
        raise UserError(f"{source}: the {role} {name!r} has a control character in it.")
    if name.upper() in NO_VALUE and (role, name) not in doubted:
        doubted.add((role, name))
        listing.warn(f"{source}: '{name}' counts as a {role}. If it means none, remove those rows")


def _read_rows(table: Table, roles: list[str]) -> tuple[dict[Cells, list[str]], dict[Cells, int]]:
    """The paths by the cells of `roles` and of the label, and the line on which each such combination first stands."""
    by_cells: dict[Cells, list[str]] = defaultdict(list)
    lines: dict[Cells, int] = {}
    at, label = table.columns["path"], table.one_hot or [table.columns["label"]]
    fields = {name: table.names.index(name) for name in FIELD.findall(table.pattern)}
    width = max(number for number, name in enumerate(table.names, 1) if name)
    needed = max(*table.columns.values(), *label, *fields.values()) + 1
    cells_of = itemgetter(*[*(table.columns[role] for role in roles), *label, label[0]])  # always a tuple

    def refuse(cause: str) -> UserError:
        return UserError(f"{table.path}, line {line}: {cause}")

    def put_together(row: list[str]) -> str:
        return FIELD.sub(lambda match: row[fields[match[1]]].strip(), table.pattern)

    with open_text(table.path, log) as text, tracked(f"reading {table.path.name}", unit="rows") as advance:
        for line, row in _rows(table, text):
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


def _rows(table: Table, text: TextIO) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it begins."""
    return _csv_rows(table, text) if table.delimiter else _json_rows(table, text)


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


def _apply_legend(listing: Listing, survey: Survey, path: Path, table: Table, multilabel: bool) -> None:
    """Renames the labels by a table that has each one beside its name."""
    legend = read_header(path, {}, survey)
    headings = list(map(simplified, legend.names))
    label = simplified(table.names[table.columns["label"]])
    filled = [at for at, heading in enumerate(headings) if heading]
    named = [at for at in filled if "name" in headings[at] and headings[at] != label]
    keys = [headings.index(label)] if label in headings else [at for at in filled if at not in (named or filled[1:2])]
    named = named or [at for at in filled if at not in keys]
    if len(keys) != 1 or len(named) != 1:
        wanted = f"one called '{table.names[table.columns['label']]}' and one called 'name'"
        raise UserError(f"data.legend={path} must have only a label's and a name's column, or else {wanted}.")
    (key,), (at,) = keys, named
    labels = {own for label in listing.class_sizes() for own in (members(label) if multilabel else [label])}
    names: dict[str, str] = {}
    with open_text(path, log) as text:
        for line, row in _rows(legend, text):
            own, name = (whole_number(row[key].strip()), row[at].strip()) if len(row) > max(key, at) else ("", "")
            if own in labels and name and names.setdefault(own, name) != name:
                raise UserError(f"{path}, line {line}: the label '{own}' has two names.")
    if unnamed := sorted(labels - set(names)):
        raise UserError(f"data.legend={path} has no name for the labels {listed(unnamed)}.")
    by_label, listing.paths = listing.paths, defaultdict(list)
    for (domain, label, part), paths in by_label.items():
        name = joined(map(names.__getitem__, members(label))) if multilabel else names[label]
        listing.paths[domain, name, part] += paths
    listing.legend = path


def _check_numbering(listing: Listing) -> None:
    """Refuses numbers that stand for different folders in two domains, as when one domain lacks a class."""
    by_domain: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (domain, label, _), paths in listing.paths.items():
        by_domain[domain][label] += paths
    number_of: dict[str, tuple[str, str]] = {}
    for domain, by_label in by_domain.items():
        if len(by_label) < 2:
            continue
        for label, folder in (folder_names(by_label) or {}).items():
            first_label, first_domain = number_of.setdefault(folder, (label, domain))
            if first_label != label:
                raise UserError(
                    f"{listing.annotations[0]}: the images in folders called '{folder}' have the label {first_label} "
                    f"in {first_domain} and {label} in {domain}. "
                    "Give every domain the same numbers, or write class names."
                )
