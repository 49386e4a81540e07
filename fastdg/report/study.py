"""Sorts one data set's runs into rows, and chooses each row's settings by source validation."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdg.config.presets import PRESETS, full_name
from fastdg.report.runs import Run
from fastdg.results.differences import MAY_CHANGE

# Runs that differ in these are other experiments, and not rivals: each value gets a row.
ROW_KEYS = ["model.name", "model.pretrained", "data.image_size", "data.sources", "data.split", "data.holdout"]
ROW_KEYS += ["data.pixels", "data.rename", "data.columns"]
NO_SETTING = (MAY_CHANGE - {"train.steps"}) | {"seed", "data.target", "train.log_every"}

Choice = Callable[[Run], float]


def by_validation(run: Run) -> float:
    return float((run.result or {})["val_accuracy"])


def by_target(run: Run) -> float:
    return float((run.result or {})["target_accuracy"])


@dataclass(frozen=True)
class Row:
    name: str
    split_by: dict[str, Any]  # the keys, other than the method, that set it apart
    runs: list[Run]

    @property
    def seeds(self) -> list[int]:
        return sorted({run.keys["seed"] for run in self.runs})

    def tuned_keys(self) -> list[str]:
        """Those that differ among one target's runs. Between targets, a config's own rows may differ too."""
        groups = _grouped(self.runs, lambda run: run.target).values()
        return [key for key in _setting_keys(self.runs[0]) if any(_varies(key, runs) for runs in groups)]

    def chosen(self, target: str, by: Choice = by_validation) -> dict[int, Run]:
        """By seed. A seed counts only once it has every setting: the one that is missing might have won."""
        runs = [run for run in self.runs if run.target == target]
        wanted, chosen = set(map(_setting, runs)), {}
        for seed in self.seeds:
            finished = {}
            for run in sorted(runs, key=lambda run: run.folder, reverse=True):  # of two copies, the first counts
                if run.keys["seed"] == seed and run.result:
                    finished[_setting(run)] = run
            if finished and set(finished) == wanted:
                chosen[seed] = max((finished[setting] for setting in sorted(finished)), key=by)
        return chosen


@dataclass(frozen=True)
class Study:
    name: str  # the data set's
    rows: list[Row]
    targets: list[str]

    @property
    def runs(self) -> list[Run]:
        return list({run.folder: run for row in self.rows for run in row.runs}.values())

    def baseline(self, row: Row) -> Row | None:
        """ERM under the same conditions, or else the only ERM that there is."""
        erms = [other for other in self.rows if all(map(is_plain_erm, other.runs))]
        fair = [erm for erm in erms if all(erm.split_by.get(key) == row.split_by.get(key) for key in ROW_KEYS)]
        if len({repr(erm.split_by) for erm in fair}) > 1:
            fair = [erm for erm in fair if erm.split_by == row.split_by]
        erm = max(fair, key=lambda erm: len(erm.runs), default=None)
        return None if erm is None or erm is row or self.saw_other_images(row, erm) else erm

    def saw_other_images(self, *rows: Row) -> bool:
        finished = _grouped((run for row in rows for run in row.runs if run.result), lambda run: run.target)
        return any(len({(run.result or {})["data_fingerprint"] for run in runs}) > 1 for runs in finished.values())


def studies(runs: list[Run], split_by: list[str]) -> list[Study]:
    """A data set is known by its folder's name, so that it may lie elsewhere on another node."""
    by_data = _grouped(runs, lambda run: Path(str(run.keys["data.root"])).name)
    return [_study(name, their_runs, split_by) for name, their_runs in by_data.items()]


def _study(name: str, runs: list[Run], split_by: list[str]) -> Study:
    keys = [key for key in dict.fromkeys([*ROW_KEYS, *split_by]) if key != "method" and _varies(key, runs)]
    if not any(run.rows for run in runs):
        order = list(PRESETS)
        runs = sorted(
            runs, key=lambda run: order.index(run.keys["method"]) if run.keys["method"] in order else len(order)
        )
    rows: dict[str, Row] = {}
    for run in runs:
        values = {key: run.keys[key] for key in keys if key in ROW_KEYS or not run.config.ignores(key)}
        for own in run.rows or [full_name(run.keys)]:
            title = ", ".join(dict.fromkeys([*own.split(", "), *(f"{key}={value}" for key, value in values.items())]))
            rows.setdefault(title, Row(title, values, [])).runs.append(run)
    return Study(name, list(rows.values()), sorted({run.target for run in runs}))


def is_plain_erm(run: Run) -> bool:
    return full_name(run.keys) == "erm"


def _setting_keys(run: Run) -> list[str]:
    return [key for key in run.keys if key not in NO_SETTING and not run.config.ignores(key)]


def _setting(run: Run) -> str:
    return repr(sorted((key, repr(run.keys[key])) for key in _setting_keys(run)))


def _varies(key: str, runs: Iterable[Run]) -> bool:
    return len({repr(run.keys.get(key)) for run in runs}) > 1


def _grouped(runs: Iterable[Run], name: Callable[[Run], str]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[name(run)].append(run)
    return groups
