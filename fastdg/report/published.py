"""The papers' accuracies, for runs that followed their protocol."""

from dataclasses import asdict
from functools import cache
from itertools import product
from typing import Any

from fastdg.config.checks import flatten
from fastdg.config.loading import load_quietly
from fastdg.data.benchmarks import BENCHMARKS
from fastdg.report.runs import Entry
from fastdg.report.study import RunGroup, Study
from fastdg.run.differences import NO_SETTING
from fastdg.sweep.recipes import Arm, Grid, load_recipe, sweep_names

MAY_DIFFER = NO_SETTING | {"train.precision", "data.columns", "data.rename"}


def published(study: Study, group: RunGroup, in_domain: bool) -> float | None:
    """The average over targets. Every key must be the shipped sweep's, and the counts the benchmark's."""
    counts = {tuple(sorted(run.result["images"].values())) for run in group.runs if run.result}
    known = [each for each in BENCHMARKS.values() if counts == {tuple(sorted(each.images.values()))}]
    if not known:
        return None
    finished = next(run.result for run in group.runs if run.result)
    if study.targets != sorted(finished["images"]) or len(finished["classes"]) != known[0].classes:
        return None
    by_target = [[run for run in group.runs if run.target == target] for target in study.targets]
    for config, arm in _arms():
        figure = (arm.published_in_domain if in_domain else arm.published).get(config)
        same_data = load_quietly(config).data.root == f"data/{known[0].folder}"
        if figure and same_data and all(runs and _follows(runs, config, arm) for runs in by_target):
            return figure
    return None


@cache
def _arms() -> list[tuple[str, Arm]]:
    recipes = map(load_recipe, sweep_names())
    return [(config, arm) for recipe in recipes for config in recipe.configs for arm in recipe.arms]


def _follows(runs: list[Entry], config: str, arm: Arm) -> bool:
    """Whether one target's runs try the paper's whole grid, or else use the config's own tuned values."""

    def protocols(grid: Grid) -> set[str]:
        settings = product(*([f"{key}={value}" for value in values] for key, values in grid.items()))
        configs = (load_quietly(config, [*setting, f"data.target={runs[0].target}"]) for setting in settings)
        return {_protocol(flatten(asdict(each))) for each in configs}

    if [runs[0].keys["method"]] != arm.grid["method"]:
        return False
    for run in runs:
        official = run.keys["data.split"] == "official"
        if official and run.result and len(run.result["official_split"]) < len(run.result["images"]):
            return False  # it fell back to another split
    fixed = {key: values for key, values in arm.grid.items() if len(values) == 1}
    return {_protocol(run.keys) for run in runs} in (protocols(arm.grid), protocols(fixed))


def _protocol(keys: dict[str, Any]) -> str:
    return repr(sorted((key, value) for key, value in keys.items() if key not in MAY_DIFFER))
