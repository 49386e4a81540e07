"""The papers' figures, for a row that was trained as theirs was."""

from dataclasses import asdict
from functools import cache
from itertools import product
from typing import Any

from fastdg.config.checks import flatten
from fastdg.config.loading import load_quietly
from fastdg.data.benchmarks import BENCHMARKS
from fastdg.report.runs import Run
from fastdg.report.study import NO_SETTING, Row, Study
from fastdg.sweep.recipes import Arm, Grid, load_recipe, sweep_names

FREE = NO_SETTING | {"train.precision", "data.columns", "data.rename"}


def published(study: Study, row: Row, in_domain: bool) -> float | None:
    """The average over targets. Every key must be the shipped sweep's, and the counts the benchmark's."""
    counts = {tuple(sorted(run.result.get("images", {}).values())) for run in row.runs if run.result}
    known = [each for each in BENCHMARKS.values() if counts == {tuple(sorted(each.images.values()))}]
    if not known:
        return None
    finished = next(run.result for run in row.runs if run.result)
    if study.targets != sorted(finished["images"]) or len(finished["classes"]) != known[0].classes:
        return None
    by_target = [[run for run in row.runs if run.target == target] for target in study.targets]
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


def _follows(runs: list[Run], config: str, arm: Arm) -> bool:
    """One target's runs either try the paper's every value, or take the one that the config has from its authors."""

    def protocols(grid: Grid) -> set[str]:
        settings = product(*([f"{key}={value}" for value in values] for key, values in grid.items()))
        configs = (load_quietly(config, [*setting, f"data.target={runs[0].target}"]) for setting in settings)
        return {_binding(flatten(asdict(each))) for each in configs}

    if [runs[0].keys["method"]] != arm.grid["method"]:
        return False
    for result in (run.result for run in runs if run.keys["data.split"] == "official"):
        if result and len(result["official_split"]) < len(result["images"]):
            return False  # it fell back to another split
    fixed = {key: values for key, values in arm.grid.items() if len(values) == 1}
    return {_binding(run.keys) for run in runs} in (protocols(arm.grid), protocols(fixed))


def _binding(keys: dict[str, Any]) -> str:
    return repr(sorted((key, value) for key, value in keys.items() if key not in FREE))
