"""A CSV, TSV or JSON Lines file with a row for each image."""

import csv
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from fastdg.common.errors import UserError, listed
from fastdg.common.paths import user_path
from fastdg.common.text import parse_json
from fastdg.data.label_sets import joined, members
from fastdg.data.layouts.columns import SAMPLED_ROWS, Row, Table, as_cell, find_columns
from fastdg.data.layouts.labels import gather_labels, whole_number
from fastdg.data.layouts.listing import Listing, domains_by_folder
from fastdg.data.layouts.lists import folder_names
from fastdg.data.layouts.locating import usual_bases
from fastdg.data.layouts.parts import PART_FILE, SplitPart, domain_and_part, part_in
from fastdg.data.layouts.rows import FIELD, add_rows
from fastdg.data.layouts.survey import JSON_LINES, TITLE_LINES, Survey

DELIMITERS = ",;\t|"
ID_NAMES = ("imageid", "imagename", "imgid", "imgname", "id")  # the path's column, if its cells do name images


class TextTable(Table):
    """Its columns are told from its first lines. A row's number is the line on which it begins."""

    def __init__(self, survey: Survey, path: Path, chosen: Mapping[str, str]) -> None:
        lines = survey.texts.first_lines(path)
        if path.suffix.lower() in JSON_LINES:
            names, sample = _json_header(lines)
        else:
            self.line, self.delimiter, names = _csv_header(lines, chosen)
            sample = _rows_in(lines[self.line : self.line + SAMPLED_ROWS], self.delimiter)
        super().__init__(survey, path, names, sample, chosen)
        self.length = max(0, len(lines) * path.stat().st_size // max(1, sum(map(len, lines))) - self.line)  # about
        self.holds_confidences = "confidence" in self.headings

        fields = FIELD.findall(pattern := chosen.get("path", ""))
        if fields and pattern not in names and set(fields) <= set(names):
            self.pattern, self.columns["path"] = pattern, names.index(fields[0])
        self.find_class_columns()
        self.is_guessed = bool(self.one_hot)  # whether the cells, and not the names, showed what a column is
        if "path" not in (*self.columns, *chosen) and set(self.headings) & set(ID_NAMES) and (naming := self.naming):
            # Rows are often numbered as the images are, and yet another column says which image each one is about.
            is_sure = len(naming) == 1 or not self.is_numeric(naming[0])
            if is_sure and self.headings[naming[0]] in ID_NAMES:
                self.columns, self.is_guessed = {"path": naming[0], **self.columns}, True

    def rows(self) -> Iterator[tuple[int, Row]]:
        with self.survey.texts.open(self.path) as text:
            yield from self._csv_rows(islice(text, self.line, None)) if self.delimiter else self._json_rows(text)

    @cached_property
    def naming(self) -> list[int]:
        """The columns in which most cells name an image, and mostly another one. Plain numbers come last."""
        columns = enumerate(map(self.cells, range(len(self.names))))
        found = [at for at, cells in columns if 2 * sum(map(self.survey.names_an_image, set(cells))) > len(cells)]
        return sorted(found, key=self.is_numeric)

    @property
    def describes_images(self) -> bool:
        """Whether it seems to have a row for each, even if no cell is an image's name."""
        return bool(self.naming) or (len(self.names) > 1 and 2 * self.length >= self.survey.total > 0)

    def question(self, guess: str = "") -> str:
        if any(self.survey.names_an_image(self.names[at]) for at in self.naming):
            return f"{super().question()}. The first row must name the columns, and here it is about an image"
        free = [at for at, name in enumerate(self.names) if name and at not in (*self.columns.values(), *self.naming)]
        likely = {"path": self.naming[:1], "label": free if len(free) == 1 and self.repeats_values(free[0]) else []}
        if keys := [f"data.columns.{role}={self.names[at]}" for role in self.missing for at in likely.get(role, ())]:
            guess += f", perhaps {shlex.join(keys)}"
        if "path" in self.missing and not self.naming:
            guess += ". A path can be put together from columns, as in data.columns.path='{folder}/{id}.png'"
        return f"{super().question(guess)}. The first row must name the columns"

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[tuple[int, Row]]:
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line = self.line + 1
        try:
            for row in reader:
                yield line, row
                line = self.line + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.where(line)}: {error}. Is a quote left open?") from None

    def _json_rows(self, lines: Iterator[str]) -> Iterator[tuple[int, Row]]:
        for line, content in enumerate(lines, 1):
            if content.strip():
                try:
                    yield line, list(map(as_cell, map(parse_json(content).get, self.names)))
                except (ValueError, AttributeError):
                    raise UserError(f"{self.where(line)}: this is not one JSON object.") from None


def _csv_header(lines: list[str], chosen: Mapping[str, str]) -> tuple[int, str, Row]:
    """The line and the delimiter that give the most known columns, or else the most columns, and their names."""
    headers: list[tuple[int, str, Row]] = [(1, ",", [])]
    for number, line in enumerate(lines[:TITLE_LINES], 1):
        for delimiter in DELIMITERS:
            headers += [(number, delimiter, [name.strip() for name in row]) for row in _rows_in([line], delimiter)]
    return max(headers, key=lambda header: (len(find_columns(header[2], chosen)), sum(map(bool, header[2]))))


def _rows_in(lines: list[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # it is reported, with its line, if the table is read
        rows += (row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if "".join(row).strip())
    return rows


def _json_header(lines: list[str]) -> tuple[Row, list[Row]]:
    records = []
    for line in lines[:SAMPLED_ROWS]:
        with suppress(ValueError):
            if isinstance(record := parse_json(line), dict):
                records.append(record)
    names = list(dict.fromkeys(name for record in records for name in record))
    return names, [[as_cell(record.get(name)) for name in names] for record in records]


def read_tables(survey: Survey, tables: list[TextTable]) -> Listing:
    root, config = survey.root, survey.config
    listing = Listing(root, "table", config, [table.path for table in tables])
    for table, (domain, part) in zip(tables, _domains_and_parts(root, listing.annotations), strict=True):
        table.require_columns(table.where(max(1, table.line)))
        beside = [] if table.path.parent == root else [table.path.parent, table.path.parent / "images"]
        add_rows(listing, table, domain, part, [*beside, *usual_bases(root, root / table.path.stem)])
        listing.tell(f"{table.path.relative_to(root)}: {_roles_in_words(table)}")
    if config.multilabel:
        gather_labels(listing)
    else:
        _check_numbering(listing)
    if config.legend:
        _apply_legend(listing, TextTable(survey, root / user_path(config.legend), {}), tables[0])
    return listing


def _domains_and_parts(root: Path, paths: list[Path]) -> list[tuple[str, SplitPart]]:
    """What each table's folder or name says of its rows. That counts where it has no column for it."""
    domains, parts = domains_by_folder(root, paths), [part_in(path.name) for path in paths]
    if len({path.parent for path in paths}) == len(paths):
        return [(domains[path], part_in(path.parent.relative_to(root))) for path in paths]
    if all(PART_FILE.fullmatch(path.stem) for path in paths):
        return [(domain_and_part(path)[0] or domains[path], domain_and_part(path)[1]) for path in paths]
    if all(parts) and len(set(parts)) == len(parts):  # such as train_labels.csv and test_labels.csv
        return list(zip(domains.values(), parts, strict=True))
    raise UserError(
        f"{root} has several tables of images: {listed([str(path.relative_to(root)) for path in paths])}. "
        "Set data.root to one, or to read them all, name them <domain>_<part>.csv."
    )


def _roles_in_words(table: Table) -> str:
    words = {role: f"column '{table.names[at]}'" for role, at in table.columns.items()}
    if table.pattern:
        words["path"] = f"'{table.pattern}'"
    if table.one_hot:
        words["label"] = f"whichever is 1 of the columns {listed([table.names[at] for at in table.one_hot])}"
    return ", ".join(f"the {role} is {what}" for role, what in words.items())


def _apply_legend(listing: Listing, legend: Table, table: Table) -> None:
    """Renames the labels by a table that has each one beside its name."""
    headings, label, multilabel = legend.headings, table.headings[table.columns["label"]], listing.config.multilabel
    filled = [at for at, heading in enumerate(headings) if heading]
    named = [at for at in filled if "name" in headings[at] and headings[at] != label]
    keys = [headings.index(label)] if label in headings else [at for at in filled if at not in (named or filled[1:2])]
    named = named or [at for at in filled if at not in keys]
    if len(keys) != 1 or len(named) != 1:
        wanted = f"one called '{table.names[table.columns['label']]}' and one called 'name'"
        raise UserError(f"data.legend={legend.path} must have only a label's and a name's column, or else {wanted}.")
    (key,), (at,) = keys, named
    labels = {own for label in listing.class_sizes() for own in (members(label) if multilabel else [label])}
    names: dict[str, str] = {}
    for line, row in legend.rows():
        own, name = (whole_number(row[key].strip()), row[at].strip()) if len(row) > max(key, at) else ("", "")
        if own in labels and name and names.setdefault(own, name) != name:
            raise UserError(f"{legend.where(line)}: the label '{own}' has two names.")
    if unnamed := sorted(labels - set(names)):
        raise UserError(f"data.legend={legend.path} has no name for the labels {listed(unnamed)}.")
    by_label, listing.paths, listing.legend = listing.paths, defaultdict(list), legend.path
    for (domain, label, part), paths in by_label.items():
        name = joined(map(names.__getitem__, members(label))) if multilabel else names[label]
        listing.paths[domain, name, part] += paths


def _check_numbering(listing: Listing) -> None:
    """Refuses numbers that stand for different folders in two domains, as when one domain lacks a class."""
    by_domain: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (domain, label, _), paths in listing.paths.items():
        by_domain[domain][label] += paths
    number_of: dict[str, tuple[str, str]] = {}
    for domain, by_label in by_domain.items():
        for label, folder in folder_names(by_label).items() if len(by_label) > 1 else ():
            first_label, first_domain = number_of.setdefault(folder, (label, domain))
            if first_label != label:
                raise UserError(
                    f"{listing.annotations[0]}: the images in folders called '{folder}' have the label {first_label} "
                    f"in {first_domain} and {label} in {domain}. "
                    "Give every domain the same numbers, or write class names."
                )
