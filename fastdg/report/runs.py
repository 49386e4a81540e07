"""Finds the runs below a folder, and those that a sweep planned there and that have not finished."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from fastdg.common.errors import Damaged, UserError
from fastdg.config import Config
from fastdg.config.checks import KEYS, build
from fastdg.config.sizing import AUTO
from fastdg.run import Run, upgrade
from fastdg.run.differences import NO_SETTING, as_asked, setting_of
from fastdg.run.formats import BEFORE_RETRAINING
from fastdg.run.stop import Stop, read_stop
from fastdg.sweep.jobs import Draw
from fastdg.sweep.manifest import Entries, draws_of, read_manifest

log = logging.getLogger(__name__)

NO_TARGET = "none held out"
SWEEP_DEPTH = 4  # a run's folder is this far below its sweep's
UNPLANNED: dict[str, Any] = {"keys": {}, "rows": [], "folds": {}}

Planned = dict[Path, dict[str, Any]]  # the entries of sweep.json, by folder


@dataclass(frozen=True)
class Entry:
    """A run as a report counts it. It may be only planned, and have no folder yet."""

    folder: Path
    keys: dict[str, Any]  # with `auto` for those that the run chose, so that runs of one command are alike
    result: Mapping[str, Any]  # empty until the run has finished
    rows: list[str]  # the names that a sweep file gave it
    chosen: dict[str, Any]  # what those became
    draws: list[Draw]
    folds: dict[str, "Entry"] = field(default_factory=dict)  # by the source that each holds out
    is_outdated: bool = False  # as `Run.is_outdated`
    stop: Stop | None = None  # if it has no result because it has lost
    follows: Path | None = None  # it counts only if that run, of the first seed, is chosen

    @cached_property
    def config(self) -> Config:
        return build({key: value for key, value in (self.keys | self.chosen).items() if key in KEYS})

    @cached_property
    def setting_keys(self) -> list[str]:
        return [key for key in self.keys if key not in NO_SETTING and not self.config.ignores(key)]

    @cached_property
    def setting(self) -> str:
        return setting_of({key: self.keys[key] for key in self.setting_keys})

    @property
    def target(self) -> str:
        target = self.keys["data.target"] or NO_TARGET
        return " + ".join(target) if isinstance(target, list) else str(target)

    @property
    def columns(self) -> list[str]:
        """Its target. With one source it is measured on several, and each of those counts by itself."""
        target = self.keys["data.target"]
        return target if isinstance(target, list) and len(self.keys["data.sources"] or ()) == 1 else [self.target]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        try:
            return Run(self.folder).metrics
        except Damaged:
            log.warning("%s cannot be read, so it has no curves", self.folder / "metrics.jsonl")
            return []


def folders_below(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names of those inside it. If that list is cleared, they are passed over."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Name a run's folder, or one that holds runs.")
    seen = set()
    for parent, folders, _ in os.walk(root, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link has led here before
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name != BEFORE_RETRAINING and not name.startswith("."))
        yield Path(parent), folders


def find_runs(root: Path) -> list[Entry]:
    """The folds of leave-one-domain-out selection are not among them, but inside the runs that they serve."""
    planned, begun = _planned_above(root), {}
    for folder, inside in folders_below(root):
        planned |= _by_folder(read_manifest(folder), folder.joinpath)
        if (own := Run(folder)).exists:
            begun[folder] = own
            inside.clear()

    @cache
    def entry_of(folder: Path) -> Entry:
        entry = _entry(begun.get(folder) or Run(folder), plan := planned.get(folder, UNPLANNED))
        return replace(entry, stop=None if entry.result else read_stop(folder), follows=plan.get("follows"))

    def with_folds(folder: Path) -> Entry:
        folds = planned.get(folder, UNPLANNED)["folds"]
        is_whole = all(fold in planned for fold in folds.values())  # `sweep --forget` may have dropped some
        return replace(entry_of(folder), folds={source: entry_of(fold) for source, fold in folds.items() if is_whole})

    every = [folder for folder in {**planned, **begun} if folder.is_relative_to(root)]
    only_folds = {folder for folder, plan in planned.items() if plan.get("is_fold") and not plan["rows"]}
    return list(map(with_folds, [folder for folder in every if folder not in only_folds] or every))


def _by_folder(entries: Entries, locate: Callable[[str], Path]) -> Planned:
    return {
        locate(name): entry
        | {"folds": {source: locate(fold) for source, fold in entry.get("folds", {}).items()}}
        | {"follows": locate(entry["follows"]) if "follows" in entry else None}
        for name, entry in entries.items()
    }


def _planned_above(root: Path) -> Planned:
    """If `root` is a part of a sweep with a search or folds, which only sweep.json marks: all its runs."""
    whole = root.resolve()

    def locate(sweep: Path, name: str) -> Path:
        path = sweep / name
        return root / path.relative_to(whole) if path.is_relative_to(whole) else path

    for above in whole.parents[:SWEEP_DEPTH]:
        with suppress(UserError, OSError):  # it may be another program's file
            entries = read_manifest(above)
            if any(entry.keys() & {"draws", "folds", "follows"} for entry in entries.values()):
                return _by_folder(entries, partial(locate, above))
    return {}


def _entry(run: Run, plan: dict[str, Any]) -> Entry:
    if not run.exists:
        return Entry(run.path, upgrade.keys(plan["keys"]), {}, plan["rows"], {}, draws_of(plan))
    keys = dict(run.keys)
    if isinstance(wanted := plan["keys"].get("train.steps"), int):
        keys["train.steps"] = max(keys["train.steps"], wanted)  # the sweep may want more
    chosen = {key: keys[key] for key in run.for_auto if key in run.chosen or plan["keys"].get(key) == AUTO}
    result = _result_of(run, keys["train.steps"])
    return Entry(run.path, keys | as_asked(chosen), result, plan["rows"], chosen, draws_of(plan), {}, run.is_outdated)


def _result_of(run: Run, steps: int) -> Mapping[str, Any]:
    try:
        return run.result if run.is_finished and run.result.steps == steps else {}
    except Damaged:
        log.warning("%s is damaged, so that run counts as missing", run.path / "result.json")
        return {}
