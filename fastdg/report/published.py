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
from fastdg.sweep.recipes import Arm, load_recipe, sweep_names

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
    for config, arm in _arms():
        figure = (arm.published_in_domain if in_domain else arm.published).get(config)
        same_data = load_quietly(config).data.root == f"data/{known[0].folder}"
        if figure and same_data and all(_follows(run, config, arm) for run in row.runs):
            return figure
    return None


@cache
def _arms() -> list[tuple[str, Arm]]:
    recipes = map(load_recipe, sweep_names())
    return [(config, arm) for recipe in recipes for config in recipe.configs for arm in recipe.arms]


def _follows(run: Run, config: str, arm: Arm) -> bool:
    if [run.keys["method"]] != arm.grid["method"]:
        return False
    if (
        run.result
        and run.keys["data.split"] == "official"
        and len(run.result["official_split"]) < len(run.result["images"])
    ):
        return False  # it fell back to another split
    settings = product(*([f"{key}={value}" for value in values] for key, values in arm.grid.items()))
    protocols = (flatten(asdict(load_quietly(config, [*setting, f"data.target={run.target}"]))) for setting in settings)
    return any(_binding(protocol) == _binding(run.keys) for protocol in protocols)


def _binding(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in FREE}
