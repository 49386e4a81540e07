"""Whether a table beside the classes' folders could hold other labels, or only facts such as sizes and licences."""

import re
from collections.abc import Sequence
from itertools import islice

from fastdg.common.errors import UserError
from fastdg.data.layouts.columns import simplified
from fastdg.data.layouts.survey import Survey, stem_of
from fastdg.data.layouts.table_header import Table

COVERING = 0.1  # of the images
MOST_ROWS = 20_000  # that are compared, from all through the table
LABELS = re.compile("label|truth", re.IGNORECASE)  # in a file's name
FACTS = re.compile(
    r".*(licen[cs]|copyright|author|photographer|creator|credit|attribution|width|height|bytes).*|.*url"
    r"|(file|image)?(size|format)|source|owner|date|time|timestamp|year|mode|channels|[wh]|[xy](min|max|\d)"
    r"|split|subset|set|part|partition|k?fold|(is)?(train|val|valid|validation|test)"
)


def tells_more(table: Table, survey: Survey, classes: set[str]) -> bool | None:
    """Whether a column sorts the images into groups that are not their folders. None if it is not about them."""
    try:
        every = islice(table.rows(survey.texts), 0, None, 1 + table.length // MOST_ROWS)
        rows = [[cell.strip() for cell in row] for _, row in every if len(row) >= len(table.names) > 1]
    except UserError:
        return None
    columns = list(zip(*rows, strict=False))[: len(table.names)]
    if not columns:
        return None
    if naming := table.naming_images(survey):
        key, folders = naming[0], [_folders_of(cell, survey) for cell in columns[naming[0]]]
        beside = table.path.parent.relative_to(survey.root).parts
        if table.length < COVERING * sum(size for own, size in survey.sizes.items() if own[: len(beside)] == beside):
            return False
    elif keys := [
        at for at, cells in enumerate(columns) if 2 * len(classes & set(cells)) > max(len(classes), len(rows))
    ]:
        key, folders = keys[0], [[cell] for cell in columns[keys[0]]]  # as a row for each patient's folder
    elif table.describes(survey):
        key, folders = -1, [[] for _ in rows]
    else:
        return None
    others = [at for at in range(len(columns)) if at != key and not _follows(columns[at], folders)]
    if LABELS.search(table.path.name) and len(others) == len(columns) - 1:  # and none of them is the folders'
        return True
    others = [at for at in others if not FACTS.fullmatch(simplified(table.names[at]))]
    return any(1 < len(set(columns[at])) <= len(rows) / 2 for at in others)


def _folders_of(cell: str, survey: Survey) -> list[str]:
    """From the image's own folder upwards."""
    found = survey.by_stem.get(stem_of(cell), [])
    return (found[0] if len(found) == 1 else cell.replace("\\", "/")).split("/")[-2::-1]


def _follows(cells: Sequence[str], folders: list[list[str]]) -> bool:
    """Whether the cells only repeat one level of the folders, by any names."""
    for level in range(max(map(len, folders))):
        pairs = {(cell, own[level]) for cell, own in zip(cells, folders, strict=True) if level < len(own)}
        if 1 < len(pairs) == len({cell for cell, _ in pairs}) == len({folder for _, folder in pairs}):
            return True
    return False
