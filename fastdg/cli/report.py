"""`fastdg report DIR [--format markdown|latex|csv|html] [--out FILE]`"""

import argparse
import logging
import sys
from collections.abc import Callable

from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError
from fastdg.common.paths import user_path
from fastdg.config.checks import types_of

log = logging.getLogger(__name__)

FORMATS = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html"}
NOT_REPORTS = (".json", ".jsonl", ".yaml", ".safetensors")


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    about = "tables and figures for a run or a sweep"
    parser = add_parser("report", help=about, description=f"T{about[1:]}. Settings are chosen by source validation.")
    parser.add_argument("folder", metavar="DIR", type=user_path, help="a run's folder, or any folder above runs")
    parser.add_argument("--format", choices=FORMATS.values(), help="default: by --out's ending, or markdown")
    parser.add_argument("--out", metavar="FILE", type=user_path, help="default: stdout, or DIR/report.html for a page")
    parser.add_argument("--by", metavar="KEY", action="append", default=[], help="a row for each value of this key")
    parser.add_argument("--oracle", action="store_true", help="add a column with settings chosen by the target")
    parser.add_argument("--figures", metavar="DIR", type=user_path, help="also save each figure, as PDF and SVG")
    parser.add_argument("--target", help="the one for the figures that need a model. Default: the first")
    parser.add_argument("--no-models", action="store_true", help="leave out those figures, which are slow on a CPU")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from fastdg.report import text
    from fastdg.report.adapted import adapted_tables
    from fastdg.report.caveats import warnings_of
    from fastdg.report.runs import find_runs
    from fastdg.report.study import studies
    from fastdg.report.tables import tables
    from fastdg.report.wilds import with_wilds_tables

    for key in arguments.by:
        types_of(key)
    out = arguments.out
    if out and (out.is_dir() or out.suffix in NOT_REPORTS):
        raise UserError(f"--out {out} is not a name for a report. End it in {', '.join(FORMATS)}.")
    kind = arguments.format or FORMATS.get(out.suffix.lower() if out else "", "markdown")
    adapted = adapted_tables(arguments.folder)
    runs = find_runs(arguments.folder, may_be_none=bool(adapted))
    found = studies(runs, [key for key in arguments.by if key not in ("seed", "data.target")])
    made = [*with_wilds_tables(found, lambda some: tables(some, arguments.oracle), arguments.oracle), *adapted]
    if missing := sum(not run.result for study in found for run in study.runs):
        log.warning("%d of the runs have not finished, and their cells are marked", missing)
    for study in found:
        for warning in warnings_of(study):
            log.warning("%s", warning)

    if kind == "html" or arguments.figures:
        from fastdg.report import page

        charts = page.draw_charts(found, made, arguments.target, with_models=not arguments.no_models)
        if arguments.figures:
            page.save_charts(charts, arguments.figures)
    if kind == "html":
        content = page.render(arguments.folder.resolve().name, found, made, charts)
        out = out or arguments.folder / "report.html"
    else:
        content = {"markdown": text.markdown, "latex": text.latex, "csv": text.as_csv}[kind](made)
    if out:
        write_atomically(out, content.encode(errors="backslashreplace"))
        print(out)
    else:
        sys.stdout.write(content)
