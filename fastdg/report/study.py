"""Groups one data set's runs by method, and chooses each group's settings by source validation."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdg.config.presets import PRESETS, full_name
from fastdg.report.runs import Run
from fastdg.results.differences import MAY_CHANGE
from fastdg.results.images import saw_the_same

# Runs that differ in these keys are separate experiments, so validation never chooses between them.
ROW_KEYS = ["model.name", "model.pretrained", "model.tune", "probe.enabled", "train.minutes"]
ROW_KEYS += ["data.image_size", "data.sources", "data.split", "data.holdout"]
ROW_KEYS += ["data.pixels", "data.pixel_range", "data.rename", "data.columns", "data.parts", "data.legend"]
ROW_KEYS += ["data.group_pattern", "data.min_domain_size", "data.small_domains"]
ROW_KEYS += ["data.fit", "data.multilabel", "data.separator", "model.init", "train.select_by", "train.full_weight_at"]
NO_SETTING = (MAY_CHANGE - {"train.steps"}) | {"seed", "data.target", "train.log_every"}


@dataclass(frozen=True)
class RunGroup:
    """The runs behind one line of a table: every target, seed and tuned value."""

    name: str
    split_by: dict[str, Any]  # the keys, other than the method, that set it apart
    runs: list[Run]

    @property
    def seeds(self) -> list[int]:
        return sorted({run.keys["seed"] for run in self.runs})

    def values_of(self, key: str) -> list[str]:
        return sorted({str(run.keys.get(key)) for run in self.runs})

    def tuned_keys(self) -> list[str]:
        """The keys that vary within one target. A key that varies only between targets was set by the config."""
        by_target = _grouped(self.runs, lambda run: run.target).values()
        return [key for key in _setting_keys(self.runs[0]) if any(_varies(key, runs) for runs in by_target)]

    def chosen(self, target: str, by: str = "val_score") -> dict[int, Run]:
        """Each seed's best run. A seed with an unfinished run is left out, because that run might have won."""
        runs = [run for run in self.runs if run.target == target]
        wanted = set(map(_setting, runs))
        chosen = {}
        for seed in self.seeds:
            finished = {}
            for run in sorted(runs, key=lambda run: run.folder, reverse=True):  # of two copies, the first counts
                if run.keys["seed"] == seed and run.result:
                    finished[_setting(run)] = run
            if finished and set(finished) == wanted:
                in_order = (finished[setting] for setting in sorted(finished))
                # An older run has no score, and selected by accuracy.
                chosen[seed] = max(in_order, key=lambda run: run.result.get(by, run.result["val_accuracy"]))
        return chosen


@dataclass(frozen=True)
class Study:
    name: str  # the data set's
    groups: list[RunGroup]
    targets: list[str]

    @property
    def runs(self) -> list[Run]:
        return list({run.folder: run for group in self.groups for run in group.runs}.values())

    def baseline(self, group: RunGroup) -> RunGroup | None:
        """ERM under the same conditions, or else the only ERM that there is."""
        erms = [other for other in self.groups if all(map(is_plain_erm, other.runs))]
        fair = [erm for erm in erms if all(erm.split_by.get(key) == group.split_by.get(key) for key in ROW_KEYS)]
        if len({repr(erm.split_by) for erm in fair}) > 1:
            fair = [erm for erm in fair if erm.split_by == group.split_by]
        erm = max(fair, key=lambda erm: len(erm.runs), default=None)
        return None if erm is None or erm is group or self.saw_other_images(group, erm) else erm

    def saw_other_images(self, *groups: RunGroup) -> bool:
        finished = _grouped((run for group in groups for run in group.runs if run.result), lambda run: run.target)
        return not all(saw_the_same(run.result for run in runs) for runs in finished.values())


def studies(runs: list[Run], split_by: list[str]) -> list[Study]:
    """One study for each data set. Only its folder's name counts, as its path may differ between nodes."""
    by_data = _grouped(runs, lambda run: Path(str(run.keys["data.root"])).name)
    return [_study(name, their_runs, split_by) for name, their_runs in by_data.items()]


def _study(name: str, runs: list[Run], split_by: list[str]) -> Study:
    keys = [key for key in dict.fromkeys([*ROW_KEYS, *split_by]) if key != "method" and _varies(key, runs)]
    if "data.sources" in keys and _leave_one_out_of_the_same(runs):
        keys.remove("data.sources")
    if not any(run.rows for run in runs):
        order = {method: number for number, method in enumerate(PRESETS)}
        runs = sorted(runs, key=lambda run: order.get(run.keys["method"], len(order)))
    groups: dict[str, RunGroup] = {}
    for run in runs:
        values = {key: run.keys[key] for key in keys if key in ROW_KEYS or not run.config.ignores(key)}
        for own in run.rows or [full_name(run.keys)]:
            title = ", ".join(dict.fromkeys([*own.split(", "), *(f"{key}={value}" for key, value in values.items())]))
            groups.setdefault(title, RunGroup(title, values, [])).runs.append(run)
    return Study(name, list(groups.values()), sorted({run.target for run in runs}))


def _leave_one_out_of_the_same(runs: list[Run]) -> bool:
    """Then their sources follow from their targets, as in a forecast that keeps a domain out of every fold."""
    domains = {frozenset([*run.keys["data.sources"], run.target]) if run.keys["data.sources"] else None for run in runs}
    return len(domains) == 1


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
