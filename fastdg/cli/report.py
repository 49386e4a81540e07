"""`fastdg report DIR [--select RULE] [--against METHOD] [--format markdown|latex|csv|html] [--out FILE]`"""

import argparse
import sys

from fastdg.cli.arguments import SELECTION_RULES, AddParser, add_force, print_csv
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path

FORMATS = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html"}


def register(add_parser: AddParser) -> None:
    about = "tables and figures for a run or a sweep"
    parser = add_parser("report", help=about, description=f"T{about[1:]}.")
    about = "a run's folder, or any folder above runs of fastdg or of DomainBed"
    parser.add_argument("folder", metavar="DIR", type=user_path, help=about)
    parser.add_argument("--format", choices=FORMATS.values(), help="default: by --out's ending, or markdown")
    parser.add_argument("--out", metavar="FILE", type=user_path, help="default: stdout, or DIR/report.html for a page")
    parser.add_argument("--by", metavar="KEY", action="append", default=[], help="a row for each value of this key")
    about = "what chooses the settings: source validation (the default), each source held out in turn, or the target"
    parser.add_argument("--select", choices=SELECTION_RULES, default="source", help=about)
    parser.add_argument("--oracle", action="store_true", help="add a column with settings chosen by the target")
    about = "the method or the row that the others are compared with. Default: ERM"
    parser.add_argument("--against", metavar="METHOD", help=about)
    about = "count DomainBed's unfinished runs as far as they got, as its own tables do"
    parser.add_argument("--partial", action="store_true", help=about)
    parser.add_argument("--figures", metavar="DIR", type=user_path, help="also save each figure, as PDF and SVG")
    parser.add_argument("--target", help="the one for the figures that need a model. Default: the first")
    parser.add_argument("--no-models", action="store_true", help="leave out those figures, which are slow on a CPU")
    add_force(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from fastdg.report import text
    from fastdg.report.report import Report

    report = Report(
        arguments.folder, arguments.by, arguments.select, arguments.oracle, arguments.against, arguments.partial
    )
    kind = arguments.format or FORMATS.get(arguments.out.suffix.lower() if arguments.out else "", "markdown")
    path = arguments.out or (arguments.folder / "report.html" if kind == "html" else None)
    out = OutputFile(path, kind, arguments.force) if path else None
    report.warn()
    if kind == "html" or arguments.figures:
        from fastdg.report import page

        charts = page.draw_charts(report, arguments.target, not arguments.no_models, arguments.figures, arguments.force)
    if kind == "html":
        words = page.render(report, charts)
    elif kind != "csv":
        words = {"markdown": text.markdown, "latex": text.latex}[kind](report.tables)
    content = text.as_csv(report.tables) if kind == "csv" else words.encode(errors="backslashreplace")
    if out:
        out.write(content)
        print(out.path)
    elif kind == "csv":
        print_csv([content])
    else:
        sys.stdout.write(words)
