"""The figures that need only the runs' metrics and results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import numpy as np

from fastdg.report.drawing import Plate, colour, dashes, heat_map, legend, marker, panels, short
from fastdg.report.runs import NO_TARGET, Run
from fastdg.report.study import Row, Study
from fastdg.report.tables import Table

MOST_CLASSES = 30


def accuracy(table: Table) -> Plate:
    figure, (axes,) = panels(1, height=3)
    figure.set_figwidth(8)
    columns = [*table.columns, *["average"] * (len(table.columns) > 1)]
    for number, line in enumerate(table.lines):
        shift = (number - (len(table.lines) - 1) / 2) * 0.6 / len(table.lines)
        for at, score in enumerate([*line.scores, line.average][: len(columns)]):
            if score.complete:
                axes.errorbar(
                    at + shift, score.mean, score.standard_error, fmt=marker(number), color=colour(number), capsize=2
                )
    axes.set_xticks(range(len(columns)), list(map(short, columns)))
    axes.set(ylabel="accuracy (%)", xlim=(-0.5, len(columns) - 0.5))
    axes.grid(axis="y", alpha=0.3)
    legend(figure, [line.name for line in table.lines], dots=True)
    return Plate(
        f"Accuracy {table.measure}", "By held-out domain: the mean over seeds, and its standard error.", figure
    )


def learning(study: Study) -> Iterator[Plate]:
    about = "One panel for each held-out domain. A line is the mean over seeds, and its band their range."
    for title, name, scale, more in (
        ("Training loss", "loss", 1, " SFA's loss has a second term, from the end of its warm-up."),
        (
            "Source validation accuracy",
            "val_accuracy",
            100,
            " The target has no curve: it is measured once, after the choice.",
        ),
    ):
        figure, axes = panels(len(study.targets), sharey=True)
        for panel, target in zip(axes, study.targets, strict=True):
            for number, row in enumerate(study.rows):
                _curve(panel, row.chosen(target).values(), (name,), scale, number)
            panel.set(title=short(target), xlabel="step")
        axes[0].set_ylabel("loss" if name == "loss" else "accuracy (%)")
        legend(figure, [row.name for row in study.rows])
        yield Plate(title, about + more, figure)


def by_class(study: Study) -> Iterator[Plate]:
    held_out = [target for target in study.targets if target != NO_TARGET]
    field, means = "target_by_class" if held_out else "val_by_class", {}
    for row in study.rows:
        if runs := _all_chosen(row, held_out or study.targets):
            values = defaultdict(list)
            for each in (each for run in runs for each in (run.result or {}).get(field, {}).values()):
                for name, value in each.items():
                    values[name].append(100 * value)
            means[row.name] = {name: fmean(found) for name, found in values.items()}
    if not (names := sorted({name for row in means.values() for name in row})):
        return
    caption = f"Percent, on {'the targets' if held_out else 'source validation'}: the mean over domains and seeds."
    if len(names) > MOST_CLASSES:
        caption += f" These are the {MOST_CLASSES} hardest of {len(names)} classes."
        names = sorted(names, key=lambda name: fmean(row[name] for row in means.values() if name in row))[:MOST_CLASSES]
    figure, (axes,) = panels(1, height=0.6 + 0.32 * len(means))
    figure.set_figwidth(min(10.4, 3 + 0.7 * len(names)))
    heat_map(axes, np.array([[row.get(name, np.nan) for name in names] for row in means.values()]), list(means), names)
    yield Plate("Accuracy by class", caption, figure)


def wider_views(study: Study) -> Iterator[Plate]:
    for row in study.rows:
        runs = _all_chosen(row, study.targets)
        if not (runs and runs[0].keys["dcaug.reward"] != "none" and (runs[0].result or {}).get("wider_by_operation")):
            continue
        sources = sorted({name for run in runs for name in (run.result or {})["sources"]})
        figure, axes = panels(len(study.targets), sharey=True)
        for panel, target in zip(axes, study.targets, strict=True):
            for number, source in enumerate(sources):
                _curve(
                    panel,
                    row.chosen(target).values(),
                    ("wider_by_domain", source),
                    100,
                    number,
                )
            panel.set(title=short(target), xlabel="step", ylim=(0, 100))
        axes[0].set_ylabel("wider view kept (%)")
        legend(figure, sources)
        caption = "How often training took the wider view. A panel is a held-out domain, and a line is a source."
        yield Plate(f"Wider views by domain: {row.name}", caption, figure)
        yield _by_operation(row, runs)


def _by_operation(row: Row, runs: list[Run]) -> Plate:
    counts = [(run.result or {})["wider_by_operation"] for run in runs]
    shares, names = [], []
    for op in sorted({op for each in counts for op in each}):
        own = [each[op] for each in counts if op in each]
        kept, drawn = (np.sum([each[what] for each in own], axis=0) for what in ("kept", "drawn"))
        shares.append(100 * kept / np.where(drawn > 0, drawn, np.nan))
        low, high = own[0]["range"]
        names.append(f"{op} ({low:.3g} to {high:.3g})" if high > low else op)
    bins = max(map(len, shares))
    figure, (axes,) = panels(1, height=0.27 * len(names))
    columns = ["lowest", *[""] * (bins - 2), "highest"][:bins]
    heat_map(axes, np.array([np.resize(share, bins) for share in shares]), names, columns, "RdBu")
    axes.set_xlabel("magnitude, in equal parts of its range")
    caption = "The percentage of wider views that were kept, over all steps, targets and seeds. Red is mostly rejected."
    return Plate(f"Wider views by operation: {row.name}", caption, figure)


def _field(line: dict[str, Any], path: tuple[str, ...]) -> Any:
    return _field(line.get(path[0], {}), path[1:]) if len(path) > 1 else line.get(path[0])


def _all_chosen(row: Row, targets: list[str]) -> list[Run]:
    """None, unless the row is complete."""
    runs = [run for target in targets for run in row.chosen(target).values()]
    return runs if len(runs) == len(targets) * len(row.seeds) else []


def _curve(axes: Any, runs: Iterable[Run], field: tuple[str, ...], scale: float, number: int) -> None:
    curves = [
        {line["step"]: scale * found for line in run.metrics if (found := _field(line, field)) is not None}
        for run in runs
    ]
    if steps := sorted(set.intersection(*map(set, curves))) if curves else []:
        values = np.array([[curve[step] for step in steps] for curve in curves])
        axes.plot(
            steps,
            values.mean(axis=0),
            color=colour(number),
            linestyle=dashes(number),
            linewidth=1.4,
            marker="." if len(steps) < 12 else "",
        )
        axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=colour(number), alpha=0.15, linewidth=0)
    axes.grid(alpha=0.25)
