"""A DataFrame, a mapping or a Dataset as columns. They are known by what they can do, so pandas is never imported."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from torchvision.datasets.folder import DatasetFolder, default_loader

from fastdg.common.errors import UserError, listed
from fastdg.common.tracking import tracked
from fastdg.data.in_memory.images import Glance, glance_at
from fastdg.data.layouts.columns import find_columns, simplified

log = logging.getLogger(__name__)

IN_A_SAMPLE = ("image", "label", "domain")
FURTHER_NAMES = {
    "path": ("images", "paths", "files", "filenames", "x"),
    "label": ("labels", "classes", "y"),
    "domain": ("domains", "sites"),
    "split": ("splits",),
    "group": ("group", "groups"),
}
EXPECTED = 'a DataFrame, {"images": …, "labels": …, "domains": …}, or a Dataset of (image, label[, domain])'


class Columns(NamedTuple):
    cells: dict[str, list[Any]]  # by heading, without the images
    roles: dict[str, str]  # the headings, as in data.columns
    glances: list[Glance | str]
    images: Iterable[Any]  # to read them once more


def columns_of(data: Any, chosen: Mapping[str, str]) -> Columns:
    """`chosen` is data.columns."""
    if isinstance(data, tuple) and len(data) in (2, 3):
        data = dict(zip(IN_A_SAMPLE, data, strict=False))
    names = data if isinstance(data, Mapping) else getattr(data, "column_names", getattr(data, "columns", None))
    if names is None or isinstance(data, Dataset):
        return _of_dataset(data, chosen)
    columns = {str(name): _as_sequence(str(name), data[name]) for name in names}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = listed([f"'{name}' has {len(column):,}" for name, column in columns.items()])
        raise UserError(f"the columns differ in length: {lengths}. Each needs one value for each image.")
    roles = roles_of({name: next(iter(column), None) for name, column in columns.items()}, chosen)
    images = columns.pop(roles["path"])
    glances = [glance_at(image, row) for row, image in enumerate(images)]
    return Columns({name: list(column) for name, column in columns.items()}, roles, glances, images)


def _as_sequence(name: str, column: Any) -> Any:
    if getattr(column, "columns", None) is not None:
        raise UserError(f"two columns are called '{name}'. Rename one.")
    if isinstance(column, str | os.PathLike) or not isinstance(column, Iterable):
        raise UserError(f"the column '{name}' is {str(column)[:40]}, and needs one value for each image.")
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return column if hasattr(column, "__len__") else list(column)


def roles_of(first_row: Mapping[str, Any], chosen: Mapping[str, str]) -> dict[str, str]:
    names = list(first_row)
    roles = {role: names[at] for role, at in find_columns(names, chosen).items()}
    free = {simplified(name): name for name in names if name not in roles.values()}
    for role, further in FURTHER_NAMES.items():
        if role not in (*roles, *chosen) and (found := [free[name] for name in further if name in free]):
            roles[role] = found[0]
    held = [name for name in names if is_pixels(first_row[name])]
    usual = [name for name in held if simplified(name) in ("image", "images", "img")]  # before the files' own names
    if "path" not in chosen and (found := usual or ([] if "path" in roles or len(held) > 1 else held)):
        roles["path"] = found[0]
    if "path" not in roles:
        wanted = f"'{chosen['path']}'" if "path" in chosen else "of images or paths"
        raise UserError(f"there is no column {wanted} among {listed(names) or 'none'}. Choose with data.columns.path.")
    return roles


def is_pixels(value: Any) -> bool:
    return hasattr(value, "getbands") or isinstance(value, bytes | Mapping) or getattr(value, "ndim", 0) > 1


def _of_dataset(data: Any, chosen: Mapping[str, str]) -> Columns:
    """One image at a time is in memory."""
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        cure = "Give its `dataset`" if hasattr(data, "dataset") else f"It must be {EXPECTED}"
        raise UserError(f"the data is a {type(data).__name__}, which cannot be read by position. {cure}.")
    if not len(data):
        raise UserError("the data has no images.")
    notes: set[str] = set()
    first = _sample(data, 0, notes)
    roles = roles_of(first, chosen)
    cells: dict[str, list[Any]] = {name: [] for name in first if name != roles["path"] and not is_pixels(first[name])}
    glances = []
    with tracked("reading the Dataset", len(data), "images") as advance:
        for row in range(len(data)):
            sample = _sample(data, row, notes)
            glances.append(glance_at(sample.get(roles["path"]), row))
            for name, column in cells.items():
                column.append(sample.get(name))
            advance(1)
    for note in notes:
        log.warning("%s", note)
    return Columns(cells, roles, glances, (_sample(data, row, notes)[roles["path"]] for row in range(len(data))))


def item_of(data: Any, row: int, notes: set[str]) -> Any:
    """An ImageFolder gives its file and the name of its class, also from inside a Subset or a ConcatDataset."""
    gets = type(data).__getitem__
    if gets is Subset.__getitem__:
        return item_of(data.dataset, int(data.indices[row]), notes)
    if gets is ConcatDataset.__getitem__:
        part = sum(end <= row for end in data.cumulative_sizes)
        return item_of(data.datasets[part], row - [0, *data.cumulative_sizes][part], notes)
    if gets is DatasetFolder.__getitem__ and data.loader is default_loader:
        if data.transform:
            notes.add("the ImageFolder's transform is not used: fastdg resizes, augments and normalises by itself")
        path, number = data.samples[row]
        return {"image": path, "label": (data.target_transform or data.classes.__getitem__)(number)}
    return data[row]


def _sample(data: Any, row: int, notes: set[str]) -> Mapping[str, Any]:
    sample = item_of(data, row, notes)
    if isinstance(sample, Mapping):
        return sample
    if not (isinstance(sample, tuple | list) and len(sample) in (2, 3)):
        raise UserError(f"item {row} of the data is no image with its label. The data must be {EXPECTED}.")
    return dict(zip(IN_A_SAMPLE, sample, strict=False))
