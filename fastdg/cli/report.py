"""`fastdg report DIR [--select RULE] [--format markdown|latex|csv|html] [--out FILE]`"""

import argparse
import logging
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from fastdg.cli.arguments import SELECTION_RULES, AddParser, add_force, print_csv
from fastdg.common.errors import UserError, suggest
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path
from fastdg.config.checks import types_of, whole_key

if TYPE_CHECKING:
    from fastdg.report.runs import Run

log = logging.getLogger(__name__)

FORMATS = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html"}
NEVER_ROWS = ("seed", "data.target")


def register(add_parser: AddParser) -> None:
    about = "tables and figures for a run or a sweep"
    parser = add_parser("report", help=about, description=f"T{about[1:]}.")
    parser.add_argument("folder", metavar="DIR", type=user_path, help="a run's folder, or any folder above runs")
    parser.add_argument("--format", choices=FORMATS.values(), help="default: by --out's ending, or markdown")
    parser.add_argument("--out", metavar="FILE", type=user_path, help="default: stdout, or DIR/report.html for a page")
    parser.add_argument("--by", metavar="KEY", action="append", default=[], help="a row for each value of this key")
    about = "what chooses the settings: source validation (the default), each source held out in turn, or the target"
    parser.add_argument("--select", choices=SELECTION_RULES, default="source", help=about)
    parser.add_argument("--oracle", action="store_true", help="add a column with settings chosen by the target")
    parser.add_argument("--figures", metavar="DIR", type=user_path, help="also save each figure, as PDF and SVG")
    parser.add_argument("--target", help="the one for the figures that need a model. Default: the first")
    parser.add_argument("--no-models", action="store_true", help="leave out those figures, which are slow on a CPU")
    add_force(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from fastdg.report import text
    from fastdg.report.adapted import adapted_tables
    from fastdg.report.caveats import warnings_of
    from fastdg.report.machine_paths import shortener
    from fastdg.report.runs import find_runs
    from fastdg.report.study import studies
    from fastdg.report.wilds import all_tables

    for key in arguments.by:
        types_of(whole_key(key))
    kind = arguments.format or FORMATS.get(arguments.out.suffix.lower() if arguments.out else "", "markdown")
    adapted = adapted_tables(arguments.folder)
    runs = find_runs(arguments.folder, may_be_none=bool(adapted))
    path = arguments.out or (arguments.folder / "report.html" if kind == "html" else None)
    out = OutputFile(path, kind, arguments.force) if path else None
    shorten = shortener([arguments.folder, *(value for run in runs for key, value in run.keys.items() if key != "out")])
    rule = arguments.select
    _check_rule(rule, runs)
    found = [
        replace(study, groups=[replace(group, name=shorten(group.name)) for group in study.groups])
        for study in studies(runs, _row_keys(arguments.by, runs))
    ]
    made = [*all_tables(found, arguments.oracle, rule), *adapted]
    needed = (run for study in found for run in (study.runs_and_folds if rule == "leave_one_out" else study.runs))
    if missing := sum(not run.result for run in needed):
        log.warning("%d of the runs have not finished, and their cells are marked", missing)
    for study in found:
        for warning in warnings_of(study, rule):
            log.warning("%s", warning)

    if kind == "html" or arguments.figures:
        from fastdg.report import page

        with_models = not arguments.no_models
        charts = page.draw_charts(found, made, arguments.target, with_models, arguments.figures, arguments.force)
    if kind == "html":
        words = page.render(arguments.folder.resolve().name, found, made, charts, rule, shorten)
    elif kind != "csv":
        words = {"markdown": text.markdown, "latex": text.latex}[kind](made)
    content = text.as_csv(made) if kind == "csv" else words.encode(errors="backslashreplace")
    if out:
        out.write(content)
        print(out.path)
    elif kind == "csv":
        print_csv([content])
    else:
        sys.stdout.write(words)


def _check_rule(rule: str, runs: "list[Run]") -> None:
    if rule != "source" and not any(run.keys["data.target"] for run in runs):
        raise UserError(f"--select {rule} needs runs that have a data.target, and these have none. Leave it out.")
    if rule == "leave_one_out" and not any(run.folds for run in runs):
        raise UserError(
            "--select leave_one_out needs further runs, in which each source is held out too. "
            "To train them, run the sweep again with --select leave_one_out."
        )


def _row_keys(given: list[str], runs: "list[Run]") -> list[str]:
    from fastdg.report.study import entries_of

    for key in given:
        if key in NEVER_ROWS:
            log.warning("--by %s has no effect: seeds are averaged, and targets are the columns", key)
        elif (mapping := whole_key(key)) != key and key not in (known := entries_of(mapping, runs)):
            cure = suggest(key, known) if known else f"None has any entry in {mapping}."
            raise UserError(f"--by {key}: no run here sets that key. {cure}")
    return [key for key in given if key not in NEVER_ROWS]
