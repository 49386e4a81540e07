"""The report's figures, and the report as one HTML file that loads nothing from anywhere. page.html is its template."""

import re
from collections.abc import Iterator
from pathlib import Path

from fastdg import __version__
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError, suggest
from fastdg.report import curves
from fastdg.report.drawing import Chart, rendered, styled
from fastdg.report.html import template
from fastdg.report.study import NO_SETTING, Study
from fastdg.report.tables import Table
from fastdg.report.text import cells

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
    table = next(table for table in tables if table.data == study.name)
    if any(score.complete for row in table.rows for score in row.shown_scores):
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


def render(title: str, studies: list[Study], tables: list[Table], charts: Charts) -> str:
    runs = [run for study in studies for run in study.runs]
    devices = sorted({run.result["device_name"] for run in runs if run.result})
    return template("page.html", cells=cells, cell_styles=_cell_styles, settings=_settings).render(
        title=title, version=__version__, runs=runs, devices=devices, studies=studies, tables=tables, charts=charts
    )


def _cell_styles(table: Table) -> dict[tuple[int, int], str]:
    """The CSS classes by (row, column). They mark each column's best scores and its missing ones."""
    styles = {}
    for column, scores in enumerate(zip(*(row.shown_scores for row in table.rows), strict=True), 1):
        best = max((round(score.mean, 1) for score in scores if score.complete), default=None)
        for row, score in enumerate(scores):
            if score.complete and round(score.mean, 1) == best and len(scores) > 1:
                styles[row, column] = "best"
            elif score.wanted and not score.complete:
                styles[row, column] = "missing"
    return styles


def _settings(study: Study) -> list[list[str]]:
    keys = [key for key in study.runs[0].keys if key not in NO_SETTING]
    rows = [[key, *(", ".join(group.values_of(key)) for group in study.groups)] for key in keys]
    return [["key", *(group.name for group in study.groups)], *rows]
