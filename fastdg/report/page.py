"""The report's figures, and the report as one HTML file that loads nothing from anywhere. page.html is its template."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fastdg import __version__
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError, listed, suggest
from fastdg.config.checks import value_of
from fastdg.config.spelling import named
from fastdg.report import curves
from fastdg.report.drawing import Chart, rendered, styled
from fastdg.report.html import template
from fastdg.report.selection import SOURCE, choose
from fastdg.report.study import Study
from fastdg.report.tables import Table
from fastdg.report.text import cells
from fastdg.results.differences import NO_SETTING

Charts = dict[str, list[Chart]]  # by study


@styled()
def draw_charts(studies: list[Study], tables: list[Table], target: str | None, with_models: bool) -> Charts:
    """`target` is for the figures that need a model. A study that lacks it takes its first."""
    targets = [name for study in studies for name in study.targets]
    if target is not None and target not in targets:
        raise UserError(f"unknown --target '{target}'. {suggest(target, targets)}")
    return {study.name: list(_charts_of(study, tables, target, with_models)) for study in studies}


def _charts_of(study: Study, tables: list[Table], target: str | None, with_models: bool) -> Iterator[Chart]:
    if not any(run.result for run in study.runs):
        return
    table = next((table for table in tables if table.data == study.name), None)
    if table and any(score.complete for row in table.rows for score in row.shown_scores):
        yield curves.accuracy(table)
    yield from curves.learning(study)
    yield from curves.by_class(study)
    yield from curves.wider_views(study)
    if with_models:
        from fastdg.report.analyses import analyses

        yield from analyses(study, target if target in study.targets else study.targets[0])


def save_charts(charts: Charts, folder: Path) -> None:
    for name, own in charts.items():
        for number, chart in enumerate(own, 1):
            if chart.figure:
                stem = re.sub(r"\W+", "-", f"{name} {number:02} {chart.title}").strip("-").lower()[:100]
                for kind in ("pdf", "svg"):
                    write_atomically(folder / f"{stem}.{kind}", rendered(chart.figure, kind))


def render(title: str, studies: list[Study], tables: list[Table], charts: Charts, rule: str) -> str:
    runs = [run for study in studies for run in study.runs]
    devices = sorted({run.result["device_name"] for run in runs if run.result})
    choices = partial(_choices, rule=rule)
    page = template("page.html", cells=cells, cell_styles=_cell_styles, settings=_settings, choices=choices)
    about = {"title": title, "version": __version__, "runs": runs, "devices": devices, "by_source": rule == SOURCE}
    return page.render(studies=studies, tables=tables, charts=charts, **about)


def _cell_styles(table: Table) -> dict[tuple[int, int], str]:
    """The CSS classes by (row, column). They mark each column's best scores and its missing ones."""
    styles = {(row, column + 1): "best" for row, column in table.best}
    for number, row in enumerate(table.rows):
        for column, score in enumerate(row.shown_scores, 1):
            if score.wanted and not score.complete:
                styles[number, column] = "missing"
    return styles


def _settings(study: Study) -> list[list[str]]:
    keys = [key for key in study.runs[0].keys if key not in NO_SETTING]
    rows = [[key, *(listed(group.values_of(key)) for group in study.groups)] for key in keys]
    return [["key", *(group.name for group in study.groups)], *rows]


def _choices(study: Study, rule: str) -> list[list[str]]:
    rows = [["method", "target", "seed", "step", "settings", "folder"]]
    for group in study.groups:
        keys = [*group.tuned_keys(), *group.drawn_keys]
        for target in study.targets:
            for seed, (run, step, _) in choose(group, target, rule).items():
                settings = [f"trial {group.trial_of(run)}"] if group.draws else []
                settings += [text for key in keys for text in named(key, value_of(run.keys, key))]
                at = "" if step is None else str(step)
                rows.append([group.name, target, str(seed), at, ", ".join(settings), str(run.folder)])
    return rows
