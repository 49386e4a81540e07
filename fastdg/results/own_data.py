"""Finds a run's data again."""

from pathlib import Path

from fastdg.config.schema import DataConfig
from fastdg.data.index import Index
from fastdg.results.differences import fingerprint
from fastdg.results.skipped import lost_on_the_way


def as_the_run_had_it(index: Index, config: DataConfig, folder: Path, trained_on: str | None) -> Index | None:
    """With the rows of the files that it lost on its way, or None if these are other images."""
    index = index.with_places(lost_on_the_way(folder / "skipped.jsonl"))
    return index if fingerprint(index.contents(with_parts=config.split == "official")) == trained_on else None
