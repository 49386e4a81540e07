"""Finds the runs below a folder, and those that a sweep planned there and that have not finished."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from fastdg import run as stored
from fastdg.common.errors import Damaged, UserError
from fastdg.config import Config
from fastdg.config.checks import KEYS, build
from fastdg.config.sizing import AUTO
from fastdg.run import upgrade
from fastdg.run.differences import NO_SETTING, as_asked
from fastdg.run.formats import BEFORE_RETRAINING
from fastdg.sweep.jobs import Draw
from fastdg.sweep.manifest import Entries, draws_of, read_manifest

log = logging.getLogger(__name__)

NO_TARGET = "none held out"
SWEEP_DEPTH = 4  # a run's folder is this far below its sweep's
UNPLANNED: dict[str, Any] = {"keys": {}, "rows": []}

Planned = dict[Path, dict[str, Any]]  # the entries of sweep.json, by folder


@dataclass(frozen=True)
class Run:
    folder: Path
    keys: dict[str, Any]  # with `auto` for those that the run chose, so that runs of one command are alike
    result: Mapping[str, Any]  # empty until the run has finished
    rows: list[str]  # the names that a sweep file gave it
    chosen: dict[str, Any] = field(default_factory=dict)  # what those became
    draws: list[Draw] = field(default_factory=list)
    folds: dict[str, "Run"] = field(default_factory=dict)  # by the source that each holds out

    @cached_property
    def config(self) -> Config:
        return build({key: value for key, value in (self.keys | self.chosen).items() if key in KEYS})

    @cached_property
    def setting_keys(self) -> list[str]:
        return [key for key in self.keys if key not in NO_SETTING and not self.config.ignores(key)]

    @cached_property
    def setting(self) -> str:
        """It is the same in runs that differ only in their seed, their target or where they ran."""
        return repr(sorted((key, repr(self.keys[key])) for key in self.setting_keys))

    @property
    def target(self) -> str:
        target = self.keys["data.target"] or NO_TARGET
        return " + ".join(target) if isinstance(target, list) else str(target)

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        try:
            return stored.Run(self.folder).metrics
        except Damaged:
            log.warning("%s cannot be read, so it has no curves", self.folder / "metrics.jsonl")
            return []


def find_runs(root: Path, may_be_none: bool = False) -> list[Run]:
    """The folds of leave-one-domain-out selection are not among them, but inside the runs that they serve."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Name a run's folder, or one that holds runs.")
    planned, whole_sweep = _planned_above(root)
    keys = {}
    seen = set()
    for parent, folders, _ in os.walk(root, followlinks=True):
        folder = Path(parent)
        if folder.resolve() in seen:  # a link has led here before
            folders.clear()
            continue
        seen.add(folder.resolve())
        planned |= _by_folder(read_manifest(folder), folder.joinpath)
        if (own := stored.Run(folder)).exists:
            keys[folder] = own
            folders.clear()
        folders[:] = sorted(name for name in folders if name != BEFORE_RETRAINING and not name.startswith("."))

    entries = whole_sweep | planned

    @cache
    def run_in(folder: Path) -> Run:
        return _run(keys.get(folder) or stored.Run(folder), entries.get(folder, UNPLANNED))

    def with_folds(folder: Path) -> Run:
        folds = entries.get(folder, UNPLANNED).get("folds", {})
        is_whole = all(fold in entries for fold in folds.values())  # `sweep --forget` may have dropped some
        return replace(run_in(folder), folds={source: run_in(fold) for source, fold in folds.items() if is_whole})

    every = list({**planned, **keys})
    only_folds = {folder for folder, entry in planned.items() if entry.get("is_fold") and not entry["rows"]}
    runs = list(map(with_folds, [folder for folder in every if folder not in only_folds] or every))
    if not (runs or may_be_none):
        raise UserError(f"there is no run in {root}. Name the `out` of `fastdg train` or `fastdg sweep`.")
    return runs


def _by_folder(entries: Entries, locate: Callable[[str], Path]) -> Planned:
    return {
        locate(name): entry | {"folds": {source: locate(fold) for source, fold in entry.get("folds", {}).items()}}
        for name, entry in entries.items()
    }


def _planned_above(root: Path) -> tuple[Planned, Planned]:
    """If `root` is a part of a sweep with trials or folds, which only sweep.json marks: its runs, and all."""
    whole = root.resolve()

    def locate(sweep: Path, name: str) -> Path:
        path = sweep / name
        return root / path.relative_to(whole) if path.is_relative_to(whole) else path

    for above in whole.parents[:SWEEP_DEPTH]:
        with suppress(UserError, OSError):  # it may be another program's file
            entries = read_manifest(above)
            if any("draws" in entry or "folds" in entry for entry in entries.values()):
                inside = {name: entry for name, entry in entries.items() if (above / name).is_relative_to(whole)}
                return _by_folder(inside, partial(locate, above)), _by_folder(entries, partial(locate, above))
    return {}, {}


def _run(run: stored.Run, entry: dict[str, Any]) -> Run:
    if not run.exists:
        return Run(run.path, upgrade.keys(entry["keys"]), {}, entry["rows"], draws=draws_of(entry))
    keys = dict(run.keys)
    if isinstance(wanted := entry["keys"].get("train.steps"), int):
        keys["train.steps"] = max(keys["train.steps"], wanted)  # the sweep may want more
    chosen = {key: keys[key] for key in run.for_auto if key in run.chosen or entry["keys"].get(key) == AUTO}
    result = _result_of(run, keys["train.steps"])
    return Run(run.path, keys | as_asked(chosen), result, entry["rows"], chosen, draws_of(entry))


def _result_of(run: stored.Run, steps: int) -> Mapping[str, Any]:
    try:
        return run.result if run.is_finished and run.result.steps == steps else {}
    except Damaged:
        log.warning("%s is damaged, so that run counts as missing", run.path / "result.json")
        return {}
