"""Finds the runs below a folder, and those that a sweep planned there and that have not finished."""

import logging
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fastdg.common.errors import UserError
from fastdg.common.text import parse_json
from fastdg.config import Config
from fastdg.config.checks import KEYS, build, flatten
from fastdg.config.sizing import AUTO, AUTO_KEYS
from fastdg.results.caveats import of_result
from fastdg.results.formats import BEFORE_RETRAINING, RESULT_FORMAT, check_format, chosen_keys, stored_keys
from fastdg.sweep.manifest import read_manifest

log = logging.getLogger(__name__)

NO_TARGET = "none held out"


@dataclass(frozen=True)
class Run:
    folder: Path
    keys: dict[str, Any]  # with `auto` for those that the run chose, so that runs of one command are alike
    result: dict[str, Any]  # empty until the run has finished
    rows: list[str]  # the names that a sweep file gave it
    chosen: dict[str, Any] = field(default_factory=dict)  # what those became

    @cached_property
    def config(self) -> Config:
        return build({key: value for key, value in (self.keys | self.chosen).items() if key in KEYS})

    @property
    def target(self) -> str:
        target = self.keys["data.target"] or NO_TARGET
        return " + ".join(target) if isinstance(target, list) else str(target)

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        try:
            return list(map(parse_json, (self.folder / "metrics.jsonl").read_text().splitlines()))
        except (OSError, ValueError):
            log.warning("%s cannot be read, so it has no curves", self.folder / "metrics.jsonl")
            return []


def find_runs(root: Path, may_be_none: bool = False) -> list[Run]:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Name a run's folder, or one that holds runs.")
    defaults: dict[str, Any] = flatten(asdict(Config()))
    planned: dict[Path, dict[str, Any]] = {}
    keys = {}
    seen = set()
    for parent, folders, _ in os.walk(root, followlinks=True):
        folder = Path(parent)
        if folder.resolve() in seen:  # a link has led here before
            folders.clear()
            continue
        seen.add(folder.resolve())
        planned |= {folder / name: entry for name, entry in read_manifest(folder).items()}
        if own := stored_keys(folder):
            keys[folder] = own
            folders.clear()
        folders[:] = sorted(name for name in folders if name != BEFORE_RETRAINING and not name.startswith("."))
    runs = []
    for folder in {**planned, **keys}:
        entry = planned.get(folder, {"keys": {}, "rows": []})
        own = defaults | keys.get(folder, entry["keys"])
        if isinstance(wanted := entry["keys"].get("train.steps"), int):
            own["train.steps"] = max(own["train.steps"], wanted)  # the sweep may want more
        result = _result_of(folder, own["train.steps"]) if folder in keys else {}
        # A sweep takes a run whose release lacked a key for one in which that key is `auto`.
        lacked = [key for key, value in entry["keys"].items() if value == AUTO and key in AUTO_KEYS]
        lacked = [key for key in lacked if folder in keys and key not in keys[folder]]
        chosen = {key: own[key] for key in (*chosen_keys(folder), *lacked)}
        runs.append(Run(folder, own | dict.fromkeys(chosen, AUTO), result, entry["rows"], chosen))
    if not (runs or may_be_none):
        raise UserError(f"there is no run in {root}. Name the `out` of `fastdg train` or `fastdg sweep`.")
    return runs


def _result_of(folder: Path, steps: int) -> dict[str, Any]:
    path = folder / "result.json"
    try:
        result: dict[str, Any] = parse_json(path.read_bytes())
        check_format(path, result["format"], RESULT_FORMAT)
        float(result["val_accuracy"])  # raises unless it is a number
        of_result(result)  # and this unless the caveats are whole
        if result["target"]:
            float(result["target_accuracy"])
        return result if result.get("steps", steps) == steps else {}
    except FileNotFoundError:
        return {}
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        log.warning("%s is damaged, so that run counts as missing", path)
        return {}
