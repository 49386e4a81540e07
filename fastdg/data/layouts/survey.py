"""What every reader works with: the user's keys, and the files below the root, from one walk on first need."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdg.common.errors import UserError
from fastdg.common.text import Texts
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.walk import EXTENSIONS, PLAIN_EXTENSIONS, Folder, is_image, walk

JSON_LINES, SHARDS = (".jsonl", ".ndjson"), (".tar", ".tar.gz", ".tgz")
TABLES, PACKED = (".csv", ".tsv", ".tab", *JSON_LINES), (".parquet", *SHARDS)
LISTS, TREES = (".txt", ".lst", ".list", ".dat", ".data"), (".json", ".xml", ".yaml", ".yml")
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
ARRAYS = (".mat", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".h5", ".hdf5", ".arrow", ".feather", ".tfrecord")
OTHERS = (*ARRAYS, ".cls", ".db", ".sqlite", ".gz", ".bz2", ".xz", ".zip")
TEXTS = (*LISTS, *TREES, *SPREADSHEETS)  # beside tables, the kinds of file that are looked into
MAY_HOLD_LABELS = (*TABLES, *TEXTS, *PACKED, *OTHERS)
LIKE_LABELS = re.compile(r"label|annot|truth|metadata", re.IGNORECASE)  # in a name, whatever its ending
MOST_OPENED = 1000  # tables, and as many other files
TITLE_LINES = 30  # that may stand above a table's header or a list's first image


class Survey:
    def __init__(self, root: Path, config: DataConfig) -> None:
        self.root, self.config, self.texts = root, config, Texts(config.encoding)
        self.chosen = config.columns or {}
        self.extensions = PLAIN_EXTENSIONS if config.pixels == "plain" else EXTENSIONS  # in a class's folder
        self.error: UserError | None = None  # what ended the walk. A list or a table may not need that folder

    @cached_property
    def folders(self) -> dict[Folder, str]:
        """Each one's files are joined, since a string for each of millions would take three times the memory."""
        found = {}
        with tracked("listing files", unit="files") as advance:
            try:
                for folder, names in walk(self.root):
                    found[folder] = "\0".join(names)
                    advance(len(names))
            except UserError as error:
                self.error = error
        return found

    def __iter__(self) -> Iterator[tuple[Folder, list[str]]]:
        return ((folder, names.split("\0") if names else []) for folder, names in self.folders.items())

    @cached_property
    def sizes(self) -> dict[Folder, int]:
        """The number of images in each folder that has any."""
        return {folder: size for folder, names in self if (size := sum(map(is_image, names)))}

    @cached_property
    def total(self) -> int:
        return sum(self.sizes.values())

    def images_beside(self, file: Path) -> int:
        """How many lie in its folder, at any depth."""
        top = file.parent.relative_to(self.root).parts
        return sum(size for folder, size in self.sizes.items() if folder[: len(top)] == top)

    def names_an_image(self, cell: str) -> bool:
        """Whether a cell looks like an image's path, or is the name of one without its ending."""
        wanted = hash(stem_of(cell))
        return is_image(cell) or wanted in self._hashed_stems[self._hashed_stems.searchsorted(wanted) :][:1]

    @cached_property
    def _hashed_stems(self) -> NDArray[np.int64]:
        stems = (hash(name.rpartition(".")[0]) for _, names in self for name in names if is_image(name))
        return np.sort(np.fromiter(stems, np.int64))

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        """The images' paths, by their names without the ending."""
        found = defaultdict(list)
        for folder, names in self:
            for name in filter(is_image, names):
                found[stem_of(name)].append("/".join([*folder, name]))
        return dict(found)

    @cached_property
    def label_files(self) -> tuple[list[str], list[str]]:
        """The files that may hold labels, nearest first. Those like 007.xml beside 007.jpg are in the second list."""
        files: list[str] = []
        sidecars: list[str] = []
        for folder, names in self:
            others = [name for name in names if not is_image(name)]
            others = [name for name in others if name.lower().endswith(MAY_HOLD_LABELS) or LIKE_LABELS.search(name)]
            if others and not {"config.yaml", "metrics.jsonl"} <= set(names):  # a run's own folder has no labels
                stems = set(map(stem_of, filter(is_image, names)))
                paired = {name for name in others if stem_of(name.rpartition(".")[0]) in stems}
                for name in others:
                    is_sidecar = name in paired and (len(paired) > 1 or len(stems) == 1)
                    (sidecars if is_sidecar else files).append("/".join([*folder, name]))
        return sorted(files, key=lambda file: (file.count("/"), file)), sidecars

    def ending_in(self, endings: tuple[str, ...]) -> list[Path]:
        return [self.root / file for file in self.label_files[0] if file.lower().endswith(endings)]

    def to_open(self, endings: tuple[str, ...]) -> list[Path]:
        return [path for path in self.ending_in(endings)[:MOST_OPENED] if os.access(path, os.R_OK) and path.is_file()]


def stem_of(path: str) -> str:
    """An id may have dots of its own, so only an image's ending is removed."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name
