"""`fastdg forecast CONFIG [key=a,b …] out=DIR`"""

import argparse
import json
import logging
from collections.abc import Iterator
from textwrap import fill
from typing import Any

from fastdg.cli.arguments import AddParser, add_force
from fastdg.cli.sweep import add_sweep_arguments, grid_and_folder, print_plan
from fastdg.cli.train import summary
from fastdg.common.errors import UserError
from fastdg.common.outputs import OutputFile
from fastdg.common.tables import TextTable
from fastdg.run import Run, upgrade
from fastdg.run.formats import POOLED_FIGURES
from fastdg.sweep.outlook import FEWEST_DOMAINS
from fastdg.sweep.recipes import load_recipe

log = logging.getLogger(__name__)

FIGURES = ("accuracy", "balanced_accuracy", "macro_f1", "mean_average_precision")


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "forecast",
        help="show what to expect on a new domain, and train the final model",
        description="Leave each domain out in turn, for each recipe. Then train the best recipe on every domain.",
        epilog="example:\n  fastdg forecast auto data.root=my_images optim.lr=3e-5,1e-4 out=runs/forecast"
        + "\n\nThe same command does only what is missing.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_sweep_arguments(parser)
    parser.add_argument("--by", choices=FIGURES, help="the figure to compare (default: the one that selects the steps)")
    add_force(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from fastdg.sweep import forecast
    from fastdg.sweep.claims import mark
    from fastdg.sweep.prepared import Sweep, prepare
    from fastdg.sweep.schedule import Schedule

    grid, out = grid_and_folder(arguments, "a forecast")
    recipe = load_recipe(arguments.config)
    candidates = forecast.plan_folds(recipe, grid)
    runs = [run for own in candidates.values() for run in own]
    if arguments.by == ("balanced_accuracy" if runs[0].keys["data.multilabel"] else "mean_average_precision"):
        raise UserError(f"--by {arguments.by} does not exist with data.multilabel={runs[0].keys['data.multilabel']}.")
    starts_none = arguments.dry_run or arguments.list
    folds = prepare(runs, out / forecast.FOLDS, starts_none, keep_checkpoints=arguments.keep_checkpoints)
    log.info("then one more run trains on every domain")
    if starts_none:
        print_plan(folds, arguments)
        return
    if folds.left:  # refuses before the slow work
        OutputFile(out / forecast.NAME, "json", arguments.force)
    folds.train(arguments.per_gpu)

    found, final = forecast.conclude(candidates, recipe.grid | grid, out, arguments.by)
    force = arguments.force or upgrade.is_same_forecast(out / forecast.NAME, found)
    OutputFile(out / forecast.NAME, "json", force).write(json.dumps(found, indent=2).encode())
    print(*_lines(found), sep="\n", flush=True)

    mark(final, None)  # one that has diverged is tried again
    Sweep(Schedule([final]), folds.on_cpu).train()
    print(f"\n{summary(dict(Run(final.folder).result), str(out / final.name), is_forecast=True)}")


def _lines(found: dict[str, Any]) -> Iterator[str]:
    figure, domains = POOLED_FIGURES.get(found["by"], found["by"]), list(found["recipes"][0]["by_domain"])
    rows = [["recipe", *domains, "mean", "source validation"]]
    for own in found["recipes"]:
        values = *(own["by_domain"][name] for name in domains), own["mean"], own["source_validation"]
        rows.append([own["name"], *(f"{value:.1%}" for value in values)])
    yield from (f"The {figure} on each domain, when it is left out:", *TextTable(rows).lines(), "")

    if found["range"]:
        low, high = found["range"]
        sentences = [
            f"On a new domain, expect {low:.1%} to {high:.1%} with {found['chosen']}.",
            f"That is a {found['level']:.0%} prediction interval from {len(domains)} domains, for one that is no "
            "stranger than they are to one another. More domains would narrow it.",
        ]
    else:
        sentences = [
            f"There is no range to expect: {len(domains)} domains cannot show how much domains vary, and a new one may "
            f"do far worse than both. A range takes {FEWEST_DOMAINS} or more."
        ]
    if found["optimistic"]:
        sentences.append(f"The best of {len(rows) - 1} recipes is {found['chosen']}, so its own row is optimistic.")
    yield from (fill(sentence, 120, break_on_hyphens=False) for sentence in sentences)
    yield from dict.fromkeys(f"caveat: without {each['left_out']}: {each['text']}" for each in found["caveats"])
