"""The report as one HTML file, which loads nothing from anywhere."""

import base64
from collections.abc import Iterator
from html import escape
from pathlib import Path

from fastdg import __version__
from fastdg.report import curves
from fastdg.report.drawing import Plate, rendered
from fastdg.report.study import NO_SETTING, Study
from fastdg.report.tables import Table
from fastdg.report.text import cells

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def plates(study: Study, tables: list[Table], target: str | None) -> Iterator[Plate]:
    """`target` is the one for the figures that need a model. With None, those are left out."""
    if not any(run.result for run in study.runs):
        return
    table = next(table for table in tables if table.data == study.name)
    if any(score.complete for line in table.lines for score in line.scores):
        yield curves.accuracy(table)
    yield from curves.learning(study)
    yield from curves.by_class(study)
    yield from curves.wider_views(study)
    if target is not None:
        from fastdg.report.analyses import analyses

        yield from analyses(study, target)


def page(title: str, studies: list[Study], tables: list[Table], drawn: dict[str, list[Plate]]) -> str:
    runs = [run for study in studies for run in study.runs]
    devices = sorted({run.result["device_name"] for run in runs if run.result})
    about = (
        f"{sum(bool(run.result) for run in runs)} of {len(runs)} runs finished"
        + f", on {', '.join(devices)}" * bool(devices)
    )
    body = [f"<h1>{escape(title)}</h1>", f"<p>{escape(about)}. Made by fastdg {__version__}.</p>"]
    body += [_table(table) for table in tables if table.data not in drawn]
    for study in studies:
        body += [f"<h2>{escape(study.name)}</h2>", *(_table(table) for table in tables if table.data == study.name)]
        body += [*map(_plate, drawn[study.name]), _settings(study)]
    return (
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n<title>{escape(title)}</title>\n'
        f"<style>\n{Path(__file__).with_suffix('.css').read_text()}</style>\n" + "\n".join(body) + "\n</html>\n"
    )


def _table(table: Table) -> str:
    header, *rows = cells(table)
    scores = [[*line.scores, *[line.average] * (len(table.columns) > 1)] for line in table.lines]
    kinds = [[""] * len(header) for _ in rows]
    for column, own in enumerate(zip(*scores, strict=True), 1):
        best = max((round(score.mean, 1) for score in own if score.complete), default=None)
        for line, score in enumerate(own):
            is_best = score.complete and round(score.mean, 1) == best and len(own) > 1
            kinds[line][column] = "best" if is_best else "" if score.complete or not score.wanted else "missing"
    notes = "".join(f"<li>{escape(note)}</li>" for note in table.notes)
    return f"<h3>{escape(table.title)}</h3>\n{_grid(header, rows, kinds)}" + f"\n<ul>{notes}</ul>" * bool(notes)


def _grid(header: list[str], rows: list[list[str]], kinds: list[list[str]]) -> str:
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    for row, row_kinds in zip(rows, kinds, strict=True):
        lines.append(
            "".join(f'<td class="{kind}">{escape(text)}</td>' for text, kind in zip(row, row_kinds, strict=True))
        )
    return '<div class="scroll"><table>\n' + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>"


def _plate(plate: Plate) -> str:
    picture = ""
    if plate.figure:
        source = base64.b64encode(rendered(plate.figure, "svg")).decode()
        picture = f'<img alt="{escape(plate.title)}" src="data:image/svg+xml;base64,{source}">'
    return f"<figure><h3>{escape(plate.title)}</h3>\n<p>{escape(plate.caption)}</p>\n{picture}</figure>"


def _settings(study: Study) -> str:
    keys = [key for key in study.runs[0].keys if key not in NO_SETTING]
    rows = [
        [key, *(", ".join(sorted({str(run.keys.get(key)) for run in row.runs})) for row in study.rows)] for key in keys
    ]
    grid = _grid(["key", *(row.name for row in study.rows)], rows, [[""] * len(row) for row in rows])
    return f"<details><summary>Every setting</summary>\n{grid}</details>"
