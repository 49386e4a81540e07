"""sweep.json: every run that has been planned in a folder. It gives each a place, and shows what is missing."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastdg.common.atomic import write_atomically, writing
from fastdg.common.errors import UserError, counted
from fastdg.common.text import parse_json
from fastdg.config.checks import build
from fastdg.config.sizing import AUTO
from fastdg.config.spelling import as_argument, data_name, named
from fastdg.run import Run, upgrade
from fastdg.run.differences import changed_keys
from fastdg.run.formats import BEFORE_RETRAINING
from fastdg.run.upgrade.corrections import COMMIT, SINCE_THEN
from fastdg.sweep.jobs import Draw, PlannedRun, step_reached

log = logging.getLogger(__name__)

FORMAT = 1
NAME = "sweep.json"
LONGEST_NAME = 80
RECORDS = "train.record_target"

Entries = dict[str, dict[str, Any]]  # by folder. docs/formats.md has the fields


def read_manifest(folder: Path) -> Entries:
    path = folder / NAME
    if not path.is_file():
        return {}
    try:
        content = parse_json(path.read_bytes())
        if content["format"] <= FORMAT:
            return {name: _checked(entry) for name, entry in content["runs"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, or is not fastdg's. Move it away, and run the sweep again.") from None
    raise UserError(f"{path} has format {content['format']}, which needs a newer fastdg.")


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    draws_of(entry)  # raises if they are damaged
    if not all(isinstance(folder, str) for folder in (*entry.get("folds", {}).values(), entry.get("follows", ""))):
        raise TypeError
    return entry | {"keys": dict(entry["keys"]), "rows": list(map(upgrade.row_name, entry["rows"]))}


def draws_of(entry: dict[str, Any]) -> list[Draw]:
    return [
        Draw(str(each["row"]), int(each["trial"]), dict(each["ranges"]), dict(each["sources"]))
        for each in entry.get("draws", ())
    ]


@contextmanager
def editing_manifest(folder: Path) -> Iterator[Entries]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".sweep.lock").acquire()
    with lock:
        entries = read_manifest(folder)
        yield entries
        write_atomically(folder / NAME, json.dumps({"format": FORMAT, "runs": entries}).encode())


def place(runs: list[PlannedRun], entries: Entries, folder: Path) -> None:
    """Gives each run the folder that it had in an earlier sweep, or else a new one, and enters it."""
    taken: set[str] = set()
    earlier: dict[str, list[str]] = {}
    for name, entry in entries.items():
        earlier.setdefault(_place_of(entry["keys"]), []).append(name)
    if outdated := {
        name for name in entries if SINCE_THEN not in entries[name]["keys"] and _is_outdated(folder / name)
    }:
        log.warning(
            "%s here trained a method that has been corrected since, such as %s. Those stay in rows of their own, "
            "and the sweep trains today's method in new folders. fastdg at commit %s can finish any that is unfinished",
            *(counted(len(outdated), "run"), min(outdated), COMMIT),
        )
        taken |= outdated

    def folders_of(run: PlannedRun) -> list[str]:
        alike = (name for name in earlier.get(_place_of(run.keys), ()) if _is_same(run, entries[name]["keys"]))
        # More steps continue a run. Fewer than it has already trained are another one.
        most = math.inf if run.steps is None else run.steps
        same = [name for name in alike if name not in taken and step_reached(folder / name) <= most]
        same.sort(key=lambda name: -step_reached(folder / name))
        return sorted(same, key=lambda name: entries[name]["keys"]["train.steps"] != run.steps)

    # A row that began with other defaults keeps them in all its runs, or its seeds would not compare.
    changed = [run for run in runs if run.former]
    begun = {(run.config, run.name) for run in changed if folders_of(replace(run, keys=run.keys | run.former))}
    for row in begun - {(run.config, run.name) for run in changed if not run.trial and folders_of(run)}:
        log.info("%s of %s began with other defaults than today's, and keeps them", row[1], row[0])
        for run in (run for run in changed if (run.config, run.name) == row):
            run.keys |= run.former
            run.arguments += [as_argument(key, value) for key, value in run.former.items()]

    for run in runs:
        same = folders_of(run)
        # A run that also records its target has learnt the very same, so it need not be trained again.
        if not same and (same := folders_of(replace(run, keys=run.keys | {RECORDS: True}))):
            run.keys[RECORDS] = True
            run.arguments.append(f"{RECORDS}=true")
        run.folder = same[0] if same else _new_folder(run, entries)
        taken.add(run.folder)
        entry = entries.setdefault(run.folder, {"rows": []})
        entry |= {"keys": run.keys, "rows": list(dict.fromkeys([*entry["rows"], *run.rows]))}
        if fresh := [draw._asdict() for draw in run.draws if draw not in draws_of(entry)]:
            entry["draws"] = [*entry.get("draws", ()), *fresh]
        if run.is_fold:
            entry["is_fold"] = True
    for run in runs:
        entries[run.folder].pop("follows", None)
        if run.follows:
            entries[run.folder]["follows"] = run.follows.folder
        if run.folds:
            entries[run.folder]["folds"] = {source: fold.folder for source, fold in run.folds.items()}


def _is_outdated(folder: Path) -> bool:
    return any(Run(each).is_outdated for each in (folder, folder / BEFORE_RETRAINING))


def _place_of(keys: dict[str, Any]) -> str:
    return repr([keys[key] for key in ("method", "seed", "data.target")] + [data_name(keys)])


def _is_same(run: PlannedRun, old: dict[str, Any]) -> bool:
    varied_alike = all(old.get(key) == run.keys[key] for key in (*run.varied, *run.searched))
    if not varied_alike:
        return False
    steps = {old["train.steps"], run.keys["train.steps"]}
    continues = len(steps) == 1 or not (AUTO in steps or build(run.keys).tied_to_length)
    return continues and not changed_keys(upgrade.planned_keys(old, run.keys), run.keys)


def _new_folder(run: PlannedRun, entries: Entries) -> str:
    keys = run.keys
    target = keys["data.target"] or "all"
    shown = [key for key in run.varied if key not in ("method", "seed", "data.target", "data.root")]
    others = [text for key in shown for text in named(key, keys[key])]
    others += [f"trial={run.trial}"] if run.trial else []
    arm = ",".join(dict.fromkeys([*run.name.split(", "), *others]))
    domains = "+".join(target) if isinstance(target, list) else str(target)
    data = data_name(keys)
    suffixes = (f"-{number}" if number > 1 else "" for number in range(1, len(entries) + 2))
    names = (f"{_safe(data)}/{_safe(arm)}{suffix}/{_safe(domains)}/seed{keys['seed']}" for suffix in suffixes)
    return next(name for name in names if name not in entries)


def _safe(name: str) -> str:
    safe = re.sub(r"[^\w.,=+-]+", "_", name).lstrip(".") or "_"
    if len(safe) <= LONGEST_NAME:
        return safe
    return f"{safe[: LONGEST_NAME - 9]}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
