"""The report's figures, and the report as one HTML file that loads nothing from anywhere. page.html is its template."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastdg.common.errors import UserError, listed, suggest
from fastdg.common.outputs import OutputFile
from fastdg.config.checks import value_of
from fastdg.config.spelling import named
from fastdg.report import curves
from fastdg.report.drawing import Chart, rendered, styled
from fastdg.report.html import template
from fastdg.report.report import Report
from fastdg.report.selection import choose
from fastdg.report.study import Study
from fastdg.report.tables import Table
from fastdg.report.text import cells
from fastdg.run.differences import NO_SETTING

Charts = dict[str, list[Chart]]  # by study
Planned = tuple[str, Callable[[], Chart]]  # a title, and what draws its chart

KINDS = ("pdf", "svg")


@styled()
def draw_charts(report: Report, target: str | None, with_models: bool, folder: Path | None, force: bool) -> Charts:
    """`target` is for the figures that need a model. A study that lacks it takes its first.

    Also saves them in any `folder`, where a file that must not be replaced is refused before the slow ones are drawn.
    """
    targets = [name for study in report.studies for name in (*study.targets, *sorted(study.their_targets))]
    if target is not None and target not in targets:
        raise UserError(f"unknown --target '{target}'. {suggest(target, targets)}")
    planned = []
    for study in report.studies:
        for number, (title, draw) in enumerate(_charts_of(study, report.tables, target, with_models), 1):
            stem = re.sub(r"\W+", "-", f"{study.name} {number:02} {title}").strip("-").lower()[:100]
            files = [OutputFile(folder / f"{stem}.{kind}", kind, force) for kind in KINDS if folder]
            planned.append((study.name, draw, files))
    charts: Charts = {study.name: [] for study in report.studies}
    for name, draw, files in planned:
        charts[name].append(chart := draw())
        for file in files:
            if chart.figure:
                file.write(rendered(chart.figure, file.kind))
    return charts


def _charts_of(study: Study, tables: list[Table], target: str | None, with_models: bool) -> Iterator[Planned]:
    if not (study.theirs or any(run.result for run in study.runs)):
        return
    quick = [*curves.learning(study), *curves.by_class(study), *curves.wider_views(study)]
    table = next((table for table in tables if table.data == study.name), None)
    if table and any(score.complete for row in table.rows for score in row.scores):
        quick.insert(0, curves.accuracy(table))
    yield from ((chart.title, partial(replace, chart)) for chart in quick)
    if with_models and study.groups:
        from fastdg.report.analyses import analyses

        yield from analyses(study, target if target in study.targets else study.targets[0])


def render(report: Report, charts: Charts) -> str:
    runs = [run for study in report.studies for run in study.runs]
    devices = sorted({run.result["device_name"] for run in runs if run.result})
    theirs = [run for study in report.studies for row in study.theirs for run in row.needed_runs(report.rule)]
    finished = [*(bool(run.result or run.stop) for run in runs), *(not run.fault for run in theirs)]
    page = template("page.html", report.shorten, cells=cells, settings=_settings, choices=_choices)
    return page.render(vars(report), charts=charts, finished=finished, devices=devices)


def _settings(study: Study) -> Iterator[list[list[str]]]:
    """A table for each program, since each has its own keys."""
    if study.groups:
        keys = [key for key in study.runs[0].keys if key not in NO_SETTING]
        rows = [[key, *(listed(group.values_of(key)) for group in study.groups)] for key in keys]
        yield [["key", *(group.name for group in study.groups)], *rows]
    if study.theirs:
        keys = sorted({key for row in study.theirs for run in row.runs for key in run.hparams})
        rows = [[key, *(listed(row.values_of(key)) for row in study.theirs)] for key in keys]
        yield [["key", *(row.name for row in study.theirs)], *rows]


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
    for row in study.theirs:
        keys = sorted({key for own in row.runs for key in own.hparams})
        keys = [key for key in keys if len(row.values_of(key)) > 1]
        for target in sorted(row.by_target):
            for seed, (own, record, _) in row.choose(target, rule).items():
                settings = [f"trial {own.trial}", *(text for key in keys for text in named(key, own.hparams.get(key)))]
                rows.append([row.name, target, str(seed), str(record.step), ", ".join(settings), str(own.path.parent)])
    return rows
