"""The figures that need only the runs' metrics and results."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fastdg.data.layouts.listing import ONE_DOMAIN
from fastdg.report.domainbed.records import TheirRun
from fastdg.report.domainbed.rows import TheirRow, validation
from fastdg.report.drawing import Chart, colour, dot, heat_map, legend, line, panels, short
from fastdg.report.rules import SOURCE
from fastdg.report.runs import NO_TARGET, Entry
from fastdg.report.study import Row, RunGroup, Study
from fastdg.report.tables import AVERAGE, Table

MOST_CLASSES = 30


class Curve(NamedTuple):
    group: Row
    field: str  # of the metrics
    domain: str | None = None  # if that field is by domain

    def by_seed(self, target: str) -> list[dict[int, float]]:
        if isinstance(self.group, TheirRow):
            return [_of_theirs(pick.run, self.field) for pick in self.group.choose(target, SOURCE).values()]
        return list(map(self._of, self.group.chosen(target).values()))

    def _of(self, run: Entry) -> dict[int, float]:
        values = {each["step"]: each[self.field] for each in run.metrics if self.field in each}
        return {step: own[self.domain] for step, own in values.items() if self.domain in own} if self.domain else values


def _of_theirs(run: TheirRun, field: str) -> dict[int, float]:
    values = {each.step: each.loss if field == "loss" else validation(run, each) for each in run.records}
    return {step: value for step, value in values.items() if value is not None}


def accuracy(table: Table) -> Chart:
    figure, (axes,) = panels(1, height=3)
    figure.set_figwidth(8)
    columns = table.shown_columns
    for number, row in enumerate(table.rows):
        shift = (number - (len(table.rows) - 1) / 2) * 0.6 / len(table.rows)
        for at, score in enumerate(row.scores[: len(columns)]):
            if score.complete:
                axes.errorbar(at + shift, score.mean, score.standard_error, capsize=2, **dot(number))
    axes.set_xticks(range(len(columns)), list(map(short, columns)))
    axes.set(ylabel="accuracy (%)", xlim=(-0.5, len(columns) - 0.5))
    axes.grid(axis="y", alpha=0.3)
    legend(figure, [row.name for row in table.rows], dot)
    if table.columns[-1] != AVERAGE:
        axes.set_ylabel(f"{table.measure} (%)")
        return Chart("WILDS's sets", "The mean over seeds, and its standard error.", figure)
    caption = "By held-out domain: the mean over seeds, and its standard error."
    return Chart(f"Accuracy {table.measure}", caption, figure)


def learning(study: Study) -> Iterator[Chart]:
    about = "One panel for each held-out domain. A line is the mean over seeds, and its band their range."
    figure = _by_target(study, {row.name: Curve(row, "loss") for row in study.rows}, "loss", scale=1)
    more = " SFA's loss has a second term, from the end of its warm-up." if study.groups else ""
    yield Chart("Training loss", about + more, figure)
    figure = _by_target(study, {row.name: Curve(row, "val_accuracy") for row in study.rows}, "accuracy (%)")
    caption = f"{about} The target has no curve, since it has no say in the choice."
    yield Chart("Source validation accuracy", caption, figure)


def by_class(study: Study) -> Iterator[Chart]:
    held_out = [target for target in study.targets if target != NO_TARGET]
    field = "target_by_class" if held_out else "val_by_class"
    means = {}
    for group in study.groups:
        if runs := _all_chosen(group, held_out or study.targets):
            values = defaultdict(list)
            for run in runs:
                for of_one_domain in run.result[field].values():
                    for name, value in of_one_domain.items():
                        values[name].append(100 * value)
            means[group.name] = {name: fmean(found) for name, found in values.items()}
    if not (names := sorted({name for mean in means.values() for name in mean})):
        return
    caption = f"Percent, on {'the targets' if held_out else 'source validation'}: the mean over domains and seeds."
    if len(names) > MOST_CLASSES:
        caption += f" These are the {MOST_CLASSES} hardest of {len(names)} classes."
        names.sort(key=lambda name: fmean(mean[name] for mean in means.values() if name in mean))
        names = names[:MOST_CLASSES]
    figure, (axes,) = panels(1, height=0.6 + 0.32 * len(means))
    figure.set_figwidth(min(10.4, 3 + 0.7 * len(names)))
    cells = np.array([[mean.get(name, np.nan) for name in names] for mean in means.values()])
    heat_map(axes, cells, list(means), names)
    yield Chart("Accuracy by class", caption, figure)


def wider_views(study: Study) -> Iterator[Chart]:
    for group in study.groups:
        runs = _all_chosen(group, study.targets)
        if not (runs and runs[0].keys["dcaug.reward"] != "none" and runs[0].result["wider_by_operation"]):
            continue
        sources = sorted({name for run in runs for name in run.result["sources"]})
        if not runs[0].config.data.takes_every_source:
            sources = [ONE_DOMAIN]
        curves = {source: Curve(group, "wider_by_domain", source) for source in sources}
        figure = _by_target(study, curves, "wider view kept (%)", ylim=(0, 100))
        caption = "How often training took the wider view. A panel is a held-out domain, and a line is a source."
        yield Chart(f"Wider views by domain: {group.name}", caption, figure)
        yield _by_operation(group, runs)


def _by_operation(group: RunGroup, runs: list[Entry]) -> Chart:
    counts = [run.result["wider_by_operation"] for run in runs]
    percentages, names = [], []
    for op in sorted({op for each in counts for op in each}):
        own = [each[op] for each in counts if op in each]
        kept, drawn = (np.sum([each[what] for each in own], axis=0) for what in ("kept", "drawn"))
        percentages.append(100 * kept / np.where(drawn > 0, drawn, np.nan))
        low, high = own[0]["range"]
        names.append(f"{op} ({low:.3g} to {high:.3g})" if high > low else op)
    bins = max(map(len, percentages))
    figure, (axes,) = panels(1, height=0.27 * len(names))
    columns = ["lowest", *[""] * (bins - 2), "highest"][:bins]
    heat_map(axes, np.array([np.resize(each, bins) for each in percentages]), names, columns, "RdBu")
    axes.set_xlabel("magnitude, in equal parts of its range")
    caption = "The percentage of wider views that were kept, over all steps, targets and seeds. Red is mostly rejected."
    return Chart(f"Wider views by operation: {group.name}", caption, figure)


def _all_chosen(group: RunGroup, targets: list[str]) -> list[Entry]:
    """The chosen runs of every target and seed, or none if any is missing."""
    runs = [run for target in targets for run in group.chosen(target).values()]
    return runs if len(runs) == len(targets) * len(group.seeds) else []


def _by_target(study: Study, curves: dict[str, Curve], ylabel: str, scale: float = 100, **limits: Any) -> Figure:
    """One panel for each target, with all the `curves` in each."""
    targets = sorted({*study.targets, *study.their_targets})
    figure, axes = panels(len(targets), sharey=True)
    for panel, target in zip(axes, targets, strict=True):
        for number, curve in enumerate(curves.values()):
            _draw(panel, curve.by_seed(target), scale, number)
        panel.set(title=short(target), xlabel="step", **limits)
        panel.grid(alpha=0.25)
    axes[0].set_ylabel(ylabel)
    legend(figure, list(curves))
    return figure


def _draw(axes: Any, curves: list[dict[int, float]], scale: float, number: int) -> None:
    """The runs' mean and range, at the steps that all of them have logged."""
    if curves and (steps := sorted(set.intersection(*map(set, curves)))):
        values = scale * np.array([[curve[step] for step in steps] for curve in curves])
        dots = "." if len(steps) < 12 else ""
        axes.plot(steps, values.mean(axis=0), **line(number) | {"linewidth": 1.4, "marker": dots})
        axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=colour(number), alpha=0.15, linewidth=0)
