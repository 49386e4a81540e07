"""The files beside the images that may hold labels."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fastdg.data.layouts.shards import SHARDS
from fastdg.data.layouts.survey import Survey, is_image, stem_of
from fastdg.data.layouts.table_header import DELIMITED, JSON_LINES, Table, read_header

TABLES = (*DELIMITED, *JSON_LINES)
LISTS, TREES = (".txt", ".lst", ".list", ".dat", ".data"), (".json", ".xml", ".yaml", ".yml")
SPREADSHEETS, PACKED = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", *SHARDS)
ARRAYS = (".mat", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".h5", ".hdf5", ".arrow", ".feather", ".tfrecord")
OTHERS = (*ARRAYS, ".cls", ".db", ".sqlite", ".gz", ".bz2", ".xz", ".zip")
ENDINGS = (*TABLES, *LISTS, *TREES, *SPREADSHEETS, *PACKED, *OTHERS)
LIKE_LABELS = re.compile(r"label|annot|truth|metadata", re.IGNORECASE)  # in a name, whatever its ending
MOST_OPENED = 1000  # tables, and as many other files


class LabelFiles:
    def __init__(self, survey: Survey, chosen: Mapping[str, str], multilabel: bool = False) -> None:
        """`chosen` is `data.columns`."""
        self.survey, self.chosen = survey, chosen
        self.paths: list[str] = []  # from the root
        self.sidecars: list[str] = []  # such as 007.xml beside 007.jpg
        for folder, names in survey:
            others = [name for name in names if _may_hold_labels(name)]
            if others and not {"config.yaml", "metrics.jsonl"} <= set(names):  # a run's own folder has no labels
                stems = set(map(stem_of, filter(is_image, names)))
                sidecars = {name for name in others if stem_of(name.rpartition(".")[0]) in stems}
                for name in others:
                    is_sidecar = name in sidecars and (len(sidecars) > 1 or len(stems) == 1)
                    (self.sidecars if is_sidecar else self.paths).append("/".join([*folder, name]))
        self.paths.sort(key=lambda file: (file.count("/"), file))
        self.tables: list[Table] = []
        for path in self.ending_in(TABLES)[:MOST_OPENED]:
            with suppress(OSError):
                if path.is_file():
                    self.tables.append(read_header(path, chosen, survey, multilabel))

    def ending_in(self, endings: tuple[str, ...]) -> list[Path]:
        """Those nearest to the root come first."""
        return [self.survey.root / file for file in self.paths if file.lower().endswith(endings)]

    def usable_tables(self) -> list[Table]:
        return [
            table for table in self.tables if {"path", "label"} <= set(table.columns) and not self.is_submission(table)
        ]

    def is_submission(self, table: Table) -> bool:
        """A competition's form for the answers, or someone's answers."""
        name = table.path.name.lower()
        return "submission" in name and ("sample" in name or len(self.tables) > 1)


def _may_hold_labels(name: str) -> bool:
    if is_image(name):
        return False
    return name.lower().endswith(ENDINGS) or bool(LIKE_LABELS.search(name))
