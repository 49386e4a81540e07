"""to_label.csv, which `audit` writes for a person to fill in, and which `adapt --labels` reads."""

import logging
from collections.abc import Iterator
from pathlib import Path

from fastdg.common.cells import as_text_cell, csv_line
from fastdg.common.errors import UserError, counted, suggest
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.labels import whole_number
from fastdg.data.layouts.locating import file_in
from fastdg.data.layouts.survey import SPREADSHEETS, Survey
from fastdg.data.layouts.tables import TextTable
from fastdg.data.spelling import fold

log = logging.getLogger(__name__)

COLUMNS = "path", "label", "purpose"
PURPOSES = TEACH, MEASURE = "teach", "measure"
MOST_ROWS = 2000

Labels = dict[str, int]  # each file's class


def lines_to_label(teach: list[str], measure: list[str]) -> Iterator[bytes]:
    """The labels are empty, since a person tends to agree with a guess. The paths hold wherever the table goes."""
    yield csv_line(COLUMNS)
    for purpose, paths in zip(PURPOSES, (teach, measure), strict=True):
        yield from (csv_line([str(Path(path).absolute()), "", purpose]) for path in paths)


def read_labels(path: Path, classes: list[str]) -> tuple[Labels, Labels]:
    """Those to teach, and those to measure. A relative path counts from the table's folder, or else from here."""
    numbers = {fold(spelt): number for number, name in enumerate(classes) for spelt in (name, as_text_cell(name))}
    found: dict[str, tuple[str, int]] = {}
    blank = dict.fromkeys(PURPOSES, 0)
    for where, (file, label, purpose) in _rows(path):
        if (purpose := purpose.lower()) not in PURPOSES:
            raise UserError(f"{where}: the purpose is '{purpose}', and must be {TEACH} or {MEASURE}.")
        if not label:
            blank[purpose] += 1
            continue
        number = classes.index(label) if label in classes else numbers.get(fold(label))
        if (number := numbers.get(fold(whole_number(label))) if number is None else number) is None:
            raise UserError(
                f"{where}: the model has no class '{label}'. {suggest(label, classes)} To leave an image out, leave "
                "its label empty. To add a class, train with model.init."
            )
        if not (place := file_in([path.parent, Path()], file)):
            raise UserError(f"{where}: there is no file '{file}'.")
        if found.setdefault(str(place.absolute()), (purpose, number)) != (purpose, number):
            raise UserError(f"{where}: {file} has an earlier row with another label or purpose. Keep one.")
    teach, measure = ({file: n for file, (own, n) in found.items() if own == purpose} for purpose in PURPOSES)
    if not teach:
        raise UserError(f"{path} has no label for an image whose purpose is {TEACH}. Fill in the column `label`.")
    if blank[TEACH]:
        log.info("left out %s to teach, for lack of a label", counted(blank[TEACH], "image"))
    if blank[MEASURE]:
        message = "left out %s to measure, for lack of a label. If those are the hard ones, the figures are too high"
        log.warning(message, counted(blank[MEASURE], "image"))
    return teach, measure


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Where each row is, and its cells in the order of `COLUMNS`."""
    if path.suffix.lower() in SPREADSHEETS or not path.is_file():
        raise UserError(f"{path} is no CSV file. Name the to_label.csv of `fastdg audit`, filled in and saved as CSV.")
    survey = Survey(path.parent, DataConfig())
    table = TextTable(survey, path, {})
    if wrong := [name for name in COLUMNS if table.headings.count(name) != 1]:
        raise UserError(f"{path} needs one column called '{wrong[0]}'. Its first row must be {','.join(COLUMNS)}.")
    places = list(map(table.headings.index, COLUMNS))
    for count, (line, row) in enumerate(each for each in table.whole_rows(max(places) + 1) if "".join(each[1]).strip()):
        if count == MOST_ROWS:
            raise UserError(f"{path} has more than the limit of {MOST_ROWS:,} rows. Train on them with model.init.")
        yield table.where(line), [row[at].strip() for at in places]
