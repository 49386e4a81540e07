"""`fastdg evaluate RUN [key=value …] [--json] [--html FILE]`"""

import argparse
import json
import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from fastdg.cli.arguments import AddParser, model_command, output_file
from fastdg.cli.findings import MOST_CLASSES, MOST_DOMAINS
from fastdg.common.paths import user_path
from fastdg.common.tables import TextTable
from fastdg.config.loading import parse_arguments

log = logging.getLogger(__name__)


def register(add_parser: AddParser) -> None:
    about = "measure a model by domain and class, on its own data or other data"
    parser = model_command(add_parser, "evaluate", run, about)
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help="such as data.root=OTHER")
    parser.add_argument("--json", action="store_true", help="fractions in full, for a program")
    parser.add_argument("--html", metavar="FILE", type=user_path, help="also write a page, with figures and mistakes")


def run(arguments: argparse.Namespace) -> None:
    settings = parse_arguments(arguments.settings)
    out = arguments.html and output_file("--html", arguments.html, (".html", ".htm"), arguments.force)
    from fastdg.model.evaluate import evaluate
    from fastdg.model.trained import serve

    found = evaluate(serve(arguments.model, settings), settings)
    print(json.dumps(found, indent=1) if arguments.json else "\n".join(_lines(found)))
    if out:
        from fastdg.report.evaluation_page import render

        page = render(str(arguments.model), found, found["pixels"], found["pixel_range"])
        out.write(page.encode(errors="backslashreplace"))
        log.info("wrote %s", arguments.html)


def _lines(found: dict[str, Any]) -> Iterator[str]:
    from fastdg.report.evaluation_tables import by_class, by_domain, by_region, headline, overall, rejection

    for name, own in found["sets"].items():
        yield headline(found, name)
        if "wilds" in found:  # its classes are in the table below
            yield from by_region(own).lines()
            yield from by_domain(own).lines(MOST_DOMAINS, "more domains, which --json lists")
        else:
            yield from _by_domain_and_class(own)
        for table in (overall(own), by_class(own), rejection(own)):
            if lines := table.lines(MOST_CLASSES, "better classes, which --json and --html list"):
                yield from ("", *lines)
        yield ""
    for caveat in found["caveats"]:
        yield f"caveat: {caveat['text']}"


def _by_domain_and_class(own: dict[str, Any]) -> Iterator[str]:
    by_class = dict(islice(own["by_class"].items(), MOST_DOMAINS))
    rows = [["", *by_class], ["all classes", *(f"{own['by_domain'][domain]:.1%}" for domain in by_class)]]
    for kind in sorted({kind for accuracies in by_class.values() for kind in accuracies}):
        rows.append([kind, *(f"{each[kind]:.1%}" if kind in each else "-" for each in by_class.values())])
    yield from TextTable(rows).lines()
    if more := len(own["by_class"]) - len(by_class):
        yield f"and {more:,} more domains, which --json lists"
