"""Reads results.jsonl, where DomainBed appends a line for each evaluation. It starts a stopped run afresh there."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from fastdg.common.text import parse_json

RESULTS, DONE = "results.jsonl", "done"
USUAL_STEPS = 5001
FIRST_FIELD = '{"args":'
NEEDED = {"algorithm": str, "dataset": str, "hparams_seed": int, "trial_seed": int, "test_envs": list}


class Record(NamedTuple):
    step: int
    large: list[float]  # each domain's accuracy on its `in` part, which trains or tests
    small: list[float]  # and on its `out` part, which validates
    loss: float | None


@dataclass(eq=False)
class TheirRun:
    path: Path
    args: dict[str, Any]
    hparams: dict[str, Any]
    given: dict[str, Any]  # those of them that `--hparams` set
    records: list[Record] = field(default_factory=list)
    is_done: bool = False  # by the file that says so
    is_restart: bool = False
    fault: str = ""  # why it has not finished

    @property
    def seed(self) -> int:
        return int(self.args["trial_seed"])

    @property
    def trial(self) -> int:
        return int(self.args["hparams_seed"])

    @cached_property
    def setting(self) -> tuple[int, str]:
        return self.trial, json.dumps(self.given, sort_keys=True)

    @cached_property
    def held_out(self) -> frozenset[int]:
        return frozenset(self.args["test_envs"])

    @property
    def sources(self) -> list[int]:
        return [number for number in range(self.domains) if number not in self.held_out]

    @property
    def domains(self) -> int:
        return len(self.records[0].large)

    @property
    def steps(self) -> int:
        return self.args.get("steps") or USUAL_STEPS

    @property
    def last_step(self) -> int:
        return self.records[-1].step


def read_runs(folders: Iterable[Path]) -> tuple[list[TheirRun], list[str]]:
    """Also says which files gave no run, and why."""
    attempts, unread = [], []
    for path in (folder / RESULTS for folder in folders if (folder / RESULTS).is_file()):
        try:
            attempts += _attempts(path)
        except OSError as error:
            unread.append(f"{path} ({error.strerror})")
        except ValueError as error:
            unread.append(f"{path} ({error})")
    _mark_unfinished(attempts)
    runs: dict[tuple[Path, str], TheirRun] = {}
    for run in attempts:  # the last attempt counts, unless only an earlier one finished
        if earlier := runs.get(key := (run.path, repr(run.args))):
            run.is_restart = earlier.is_restart = True
        runs[key] = earlier if earlier and run.fault and not earlier.fault else run
    return list(runs.values()), unread


def _attempts(path: Path) -> list[TheirRun]:
    """Commands that are given no folder of their own all append to one file."""
    content = path.read_bytes()
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()
    attempts: list[TheirRun] = []
    latest: dict[str, TheirRun] = {}
    run, damage = None, ""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields, record = _parsed(line)
        except ValueError as error:
            damage = damage or f"line {number} {error}"
            continue
        before, run = run, latest.get(args := repr(fields["args"]))
        if before and damage and before.last_step < before.steps - 1:
            before.fault = before.fault or damage
        if not run or record.step <= run.last_step or len(record.large) != run.domains:
            run = latest[args] = TheirRun(path, fields["args"], fields["hparams"], fields["given"])
            attempts.append(run)
        run.records.append(record)
        run.fault, damage = run.fault or (damage if record.step else ""), ""
    if not run:
        raise ValueError(damage or "it is empty")
    if run.last_step < run.steps - 1:
        run.fault = run.fault or damage
    run.is_done = path.with_name(DONE).exists()
    return attempts


def _parsed(line: str) -> tuple[dict[str, Any], Record]:
    try:
        # A run that starts afresh writes on from the half line that its kill has left.
        fields = parse_json(line[max(0, line.rfind(FIRST_FIELD)) :] if line.count(FIRST_FIELD) > 1 else line)
    except ValueError:
        raise ValueError("is cut off or is not JSON") from None
    if not (isinstance(fields, dict) and isinstance(args := fields.get("args"), dict)):
        raise ValueError("has no args, as DomainBed's lines do")
    _check_types(args, NEEDED | {"steps": int | None, "checkpoint_freq": int | None})
    _check_types(fields, {"step": int, "hparams": dict})
    parts = ("in", "out")
    numbers = list(takewhile(lambda number: any(f"env{number}_{part}_acc" in fields for part in parts), count()))
    large, small = ([_accuracy(fields, f"env{number}_{part}_acc") for number in numbers or [0]] for part in parts)
    if not all(type(number) is int and number in numbers for number in args["test_envs"]):
        raise ValueError("has no accuracy for one of its test_envs")
    if not 0 < len(set(args["test_envs"])) < len(numbers):
        raise ValueError("has no source or no target")
    loss = fields.get("loss") if isinstance(fields.get("loss"), int | float) else None
    return fields | {"given": _given(args.get("hparams"))}, Record(fields["step"], large, small, loss)


def _check_types(fields: dict[str, Any], types: dict[str, Any]) -> None:
    for name, kind in types.items():
        if not isinstance(fields.get(name), kind):
            raise ValueError(f"has no valid {name}")


def _accuracy(fields: dict[str, Any], name: str) -> float:
    if type(value := fields.get(name)) not in (int, float) or not 0 <= fields[name] <= 1:
        raise ValueError(f"has no {name} from 0 to 1" + ("" if value is None else f", but {value!r:.20}"))
    return float(fields[name])


def _given(hparams: Any) -> dict[str, Any]:
    try:
        return dict(parse_json(hparams) if hparams and isinstance(hparams, str) else hparams or {})
    except (ValueError, TypeError):
        raise ValueError("has no valid hparams among its args") from None


def _mark_unfinished(runs: list[TheirRun]) -> None:
    """`done` alone is no proof: copies often lack it, and it outlives a file that was cut short.

    Nor is the number of steps. A fork may have another default, and early versions do not evaluate the last step.
    """

    def kind(run: TheirRun) -> str:
        return repr([sorted(run.args), *map(run.args.get, ("dataset", "algorithm", "steps", "checkpoint_freq"))])

    whole: dict[str, set[int]] = defaultdict(set)  # the steps at which runs of each kind are evaluated
    for run in runs:
        steps = [record.step for record in run.records]
        gap = run.args.get("checkpoint_freq") or steps[:2][-1] - steps[0] or run.steps
        if run.last_step == run.steps - 1 or (run.is_done and run.last_step + gap >= (run.args.get("steps") or 0)):
            whole[kind(run)].update(steps)
    for run in runs:
        wanted = whole[kind(run)]
        if run.last_step != max(wanted, default=None):
            run.fault = run.fault or f"it ends at step {run.last_step}"
        elif lacking := wanted - {record.step for record in run.records}:
            run.fault = run.fault or f"step {min(lacking)} has no line"
