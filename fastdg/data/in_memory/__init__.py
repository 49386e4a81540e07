"""Data that a program holds in memory is stored as a table and its images, which a run then reads like any other."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastdg.common.atomic import write_atomically
from fastdg.common.cached_folders import cached_folder
from fastdg.common.errors import UserError, counted, listed
from fastdg.common.paths import user_path
from fastdg.config.presets import Settings
from fastdg.data.in_memory.columns import Columns, columns_of
from fastdg.data.in_memory.images import Glance, file_name, write_files


def data_keys(data: Any, folder: Path, given: Mapping[str, Any] | None = None) -> Settings:
    """The keys that name this data. Whatever is no file yet is stored in `folder`, under a digest of its content.

    `given` are the user's own keys: data.columns chooses among the columns, and relative paths count from data.root.
    """
    if isinstance(data, str | os.PathLike):
        return {"data.root": os.fspath(data)}
    given = given or {}
    chosen = dict(given.get("data.columns") or {})
    columns = columns_of(data, {"group": "null"} | chosen if given.get("data.group_pattern") else chosen)
    if not columns.glances:
        raise UserError("the data has no images.")
    cells, keys = _checked_cells(columns, chosen)
    cells[columns.roles["path"]] = _paths(columns, folder, user_path(given.get("data.root") or ""))
    rows = (dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True))
    content = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    table = folder.absolute() / f"data-{_digest(content)}.jsonl"
    if not (table.is_file() and table.read_bytes() == content):
        write_atomically(table, content)
    return {"data.root": str(table), "data.layout": "table", "data.columns": columns.roles | chosen, **keys}


def _checked_cells(columns: Columns, chosen: Mapping[str, str]) -> tuple[dict[str, list[Any]], Settings]:
    cells = {name: list(map(_plain, column)) for name, column in columns.cells.items()}
    for role in ("label", "domain"):
        if rows := [str(row) for row, cell in enumerate(cells.get(columns.roles.get(role, ""), ())) if cell is None]:
            raise UserError(
                f"the {role} is missing for {counted(len(rows), 'image')}, in the rows {listed(rows)}, counting from "
                "0. Fill it in, or leave those rows out, as a DataFrame's dropna does."
            )
    if "label" not in (*columns.roles, *chosen):
        raise UserError(
            f"there is no column of labels among {listed([columns.roles['path'], *cells])}. Choose with "
            "data.columns.label, or set that to None if each class has a column of 0 and 1."
        )
    if (heading := columns.roles.get("label", "")) not in cells:
        return cells, {}
    labels = _classes(cells[heading])
    is_multilabel = any(len(own) != 1 for own in labels)
    cells[heading] = [list(map(str, own)) if is_multilabel else own[0] for own in labels]
    are_integers = all(isinstance(name, int) for own in labels for name in own)
    facts = {"data.multilabel": is_multilabel, "data.integer_labels": are_integers}
    return cells, {key: True for key in facts if facts[key]}


def _classes(labels: list[Any]) -> list[list[Any]]:
    """Each image's classes. A row of 0 and 1 for every image has a place for each class."""
    labels = [label if isinstance(label, list) else [label] for label in labels]
    if len(labels[0]) > 1 and all(len(own) == len(labels[0]) and all(flag in (0, 1) for flag in own) for own in labels):
        return [[place for place, flag in enumerate(own) if flag] for own in labels]
    for row, own in enumerate(labels):
        if not all(isinstance(name, str | int) or (isinstance(name, float) and len(own) == 1) for name in own):
            cure = "A label is a name, a whole number, a list of those, or a 0 or 1 for each class"
            raise UserError(f"the label in row {row} is {str(own)[:60]}. {cure}.")
    return [[int(name) if isinstance(name, bool) else name for name in own] for own in labels]


def _plain(value: Any) -> Any:
    """As JSON can hold it. A missing value is None, and 3.0 is 3: one NaN makes floats of a DataFrame's integers."""
    if getattr(value, "ndim", 0) > 1 or hasattr(value, "getbands") or isinstance(value, bytes):
        return None  # further images, such as masks
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value if isinstance(value, list | tuple) else sorted(value, key=str)))
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value if isinstance(value, int | str) else str(value)


def _paths(columns: Columns, folder: Path, base: Path) -> list[str]:
    """Stored images are named from the table's folder, so that the two can move together."""
    base, glances = base.absolute(), columns.glances
    files = {row: str(base / each) for row, each in enumerate(glances) if isinstance(each, str)}
    if files and not any(map(os.path.isfile, files.values())):
        raise UserError(
            f"there is no file {next(iter(files.values()))}, and nor are the other paths found. Make them absolute, or "
            "set data.root to the folder from which they count."
        )
    name = f"images-{_digest(b''.join(each.digest if isinstance(each, Glance) else b'/' for each in glances))}"
    if len(files) < len(glances):
        cached_folder(folder / name, lambda empty: write_files(columns.images, glances, empty))
    return [files.get(row) or f"{name}/{file_name(row)}" for row in range(len(glances))]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
