"""A CSV, TSV or JSON Lines file with a row for each image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from fastdg.common.errors import UserError, listed
from fastdg.common.paths import user_path
from fastdg.common.text import Texts
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.label_sets import joined, members
from fastdg.data.layouts.annotations import NAME, domain_and_part, folder_names
from fastdg.data.layouts.columns import missing_roles, refuse_twins, simplified, whole_number
from fastdg.data.layouts.listing import Listing, domains_by_folder
from fastdg.data.layouts.locating import locator, usual_bases
from fastdg.data.layouts.multilabel import gather_labels
from fastdg.data.layouts.parts import SplitPart, part_in
from fastdg.data.layouts.rows import ROWS_PER_ADVANCE, Rows, add_rows
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.table_header import Table, header_with, read_header


def read_tables(survey: Survey, tables: list[Table], config: DataConfig) -> Listing:
    listing = Listing(survey.root, "table", [table.path for table in tables], texts=survey.texts)
    for table, (domain, part) in zip(tables, _domains_and_parts(survey.root, listing.annotations), strict=True):
        add_rows(listing, _rows_of(survey, table, config), config, domain, part)
        listing.tell(f"{table.path.relative_to(survey.root)}: {_roles_in_words(table)}")
    if config.multilabel:
        gather_labels(listing, config)
    else:
        _check_numbering(listing)
    if config.legend:
        _apply_legend(listing, survey, survey.root / user_path(config.legend), tables[0], config.multilabel)
    return listing


def read_columns(path: Path, columns: Sequence[str], texts: Texts) -> Iterator[tuple[int, dict[str, str]]]:
    """The line and these cells of each row, for a published CSV whose columns are known beforehand."""
    table, found = header_with(path, columns, texts)
    cure = "Put the table back as it was published"
    positions = {name: at for name, at in zip(columns, found, strict=True) if at is not None}
    if missing := [name for name in columns if name not in positions]:
        has = listed([name for name in table.names if name]) or "none"
        raise UserError(f"{path} lacks the columns {listed(missing)}. It has {has}. {cure}.")
    needed, width = max(positions.values()) + 1, len(table.names)
    with tracked(f"reading {path.name}", unit="rows") as advance:
        for line, row in table.rows(texts):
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


def _rows_of(survey: Survey, table: Table, config: DataConfig) -> Rows:
    path, root, chosen = table.path, survey.root, config.columns or {}
    header = f"{path}, line {max(1, table.line)}"
    if missing_roles(table.columns, chosen):
        raise UserError(f"{header}: {table.question(survey, chosen)}.")
    refuse_twins(table.names, table.columns, header)
    bases = usual_bases(root, root / path.stem)
    if path.parent != root:
        bases = [path.parent, path.parent / "images", *bases]
    locate = partial(locator, survey, path, bases, column=table.names[table.columns["path"]])
    return Rows(table, partial(table.rows, survey.texts), lambda line: f"{path}, line {line}", locate)


def _roles_in_words(table: Table) -> str:
    words = {role: f"column '{table.names[at]}'" for role, at in table.columns.items()}
    if table.pattern:
        words["path"] = f"'{table.pattern}'"
    if table.one_hot:
        words["label"] = f"whichever is 1 of the columns {listed([table.names[at] for at in table.one_hot])}"
    return ", ".join(f"the {role} is {what}" for role, what in words.items())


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
    for line, row in legend.rows(survey.texts):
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
