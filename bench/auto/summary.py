"""The table of the runs on one data set and one kind of machine, and their plot of accuracy against minutes."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from bench.auto.records import Record
from fastdg.report.drawing import colour, dot, legend, panels, rendered, styled
from fastdg.report.tables import SeedScores, average


@dataclass(frozen=True)
class Point:
    """One arm with one budget, over the seeds that have every target."""

    arm: str
    budget: float | None
    runs: list[Record]

    @property
    def by_target(self) -> list[SeedScores]:
        accuracies: dict[str, dict[int, float]] = defaultdict(dict)
        for run in self.runs:
            accuracies[run.target][run.seed] = run.accuracy
        return [SeedScores(by_seed, len(by_seed)) for _, by_seed in sorted(accuracies.items())]

    @property
    def accuracy(self) -> SeedScores:
        return average(self.by_target)

    @property
    def minutes(self) -> float:
        return fmean(run.minutes for run in self.runs)


def points_of(records: list[Record], targets: list[str]) -> list[Point]:
    """A seed that lacks a target is left out, because its mean would be of other domains."""
    by_seed: dict[tuple[str, float | None, int], list[Record]] = defaultdict(list)
    for record in records:
        if record.target in targets:
            by_seed[record.arm, record.budget, record.seed].append(record)
    whole: dict[tuple[str, float | None], list[Record]] = defaultdict(list)
    for (arm, budget, _), runs in by_seed.items():
        if len(runs) == len(targets):
            whole[arm, budget] += runs
    arms = list(dict.fromkeys(arm for arm, _ in whole))
    points = [Point(arm, budget, runs) for (arm, budget), runs in whole.items()]
    return sorted(points, key=lambda point: (arms.index(point.arm), point.budget or math.inf))


def table(points: list[Point], targets: list[str]) -> str:
    lines = [["", "budget", "seeds", *sorted(targets), "average", "steps", "minutes", "longest run", "peak GB"]]
    lines.append(["---"] * len(lines[0]))
    for point in points:
        budget = "none" if point.budget is None else f"{point.budget:g}"
        accuracies = map(_with_error, [*point.by_target, point.accuracy])
        steps = fmean(run.steps for run in point.runs)
        longest, peak = max(run.minutes for run in point.runs), max(run.peak_gb for run in point.runs)
        costs = [f"{steps:,.0f}", f"{point.minutes:.1f}", f"{longest:.1f}", f"{peak:.1f}"]
        lines.append([f"`{point.arm}`", budget, str(point.accuracy.wanted), *accuracies, *costs])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


@styled()
def chart(points: list[Point], hardware: str) -> bytes:
    """An SVG, with a line for each arm and the standard error over seeds."""
    figure, (axes,) = panels(1, height=3)
    arms = list(dict.fromkeys(point.arm for point in points))
    for number, arm in enumerate(arms):
        own = [point for point in points if point.arm == arm]
        minutes, accuracies = [point.minutes for point in own], [point.accuracy.mean for point in own]
        errors = [point.accuracy.standard_error or math.nan for point in own]
        axes.errorbar(minutes, accuracies, errors, fmt="o-", color=colour(number), capsize=2)
    axes.set(xlabel=f"minutes on {hardware}", ylabel="accuracy on the unseen domain (%)", xlim=(0, None))
    axes.grid(alpha=0.25)
    legend(figure, arms, dot)
    return rendered(figure, "svg")


def _with_error(scores: SeedScores) -> str:
    error = "" if scores.standard_error is None else f" ± {scores.standard_error:.1f}"
    return f"{scores.mean:.1f}{error}"
