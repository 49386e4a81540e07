"""`fastdg forecast CONFIG [key=a,b …] out=DIR`"""

import argparse
import json
import logging
from collections.abc import Iterator
from textwrap import fill
from typing import Any

from fastdg.cli.arguments import AddParser, add_force, check_range
from fastdg.cli.sweep import jobs_left, run_or_fail, sweep_folder
from fastdg.cli.train import summary
from fastdg.common.errors import UserError
from fastdg.common.outputs import OutputFile
from fastdg.common.text import aligned
from fastdg.run import upgrade
from fastdg.sweep.manifest import editing_manifest, place, read_manifest
from fastdg.sweep.outlook import FEWEST_DOMAINS
from fastdg.sweep.recipes import load_recipe, parse_grid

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
    parser.add_argument("config", metavar="CONFIG", help="a run's config or a sweep file, or the name of a shipped one")
    parser.add_argument("settings", metavar="key=a,b", nargs="*", default=[], help="keys and their values, and out=DIR")
    parser.add_argument("--by", choices=FIGURES, help="the figure to compare (default: the one that selects the steps)")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their state, and start none")
    parser.add_argument("--per-gpu", metavar="N", type=int, default=1, help="runs at once on each GPU, or on the CPU")
    add_force(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from fastdg.sweep import forecast

    grid = parse_grid(arguments.settings)
    out = sweep_folder(grid, "a forecast")
    check_range("--per-gpu", arguments.per_gpu, 1)
    recipe = load_recipe(arguments.config)
    candidates = forecast.plan_folds(recipe, grid)
    runs = [run for candidate in candidates for run in candidate.runs]
    if arguments.by == ("balanced_accuracy" if runs[0].keys["data.multilabel"] else "mean_average_precision"):
        raise UserError(f"--by {arguments.by} does not exist with data.multilabel={runs[0].keys['data.multilabel']}.")
    folds = out / forecast.FOLDS
    if arguments.dry_run:
        place(runs, read_manifest(folds), folds)
    else:
        with editing_manifest(folds) as entries:
            place(runs, entries, folds)
    jobs, left = jobs_left(runs, folds, show=arguments.dry_run)
    log.info("then one more run trains on every domain")
    if arguments.dry_run:
        return
    if left:  # refuses before the slow work
        OutputFile(out / forecast.NAME, "json", arguments.force)
    run_or_fail(runs, left, arguments.per_gpu)

    results = {job.name: job.result() or {} for job in jobs}
    by = arguments.by or forecast.figure_to_compare(list(results.values()))
    figures = [candidate.figures(results, by) for candidate in candidates]
    best = max(range(len(figures)), key=lambda number: figures[number]["mean"])
    domain_keys = {key: values for key, values in (recipe.grid | grid).items() if key in forecast.DOMAIN_KEYS}
    of_best = [results[run.folder] for run in candidates[best].runs]
    final = forecast.final_job(candidates[best], domain_keys, out, forecast.backbone_of(of_best))
    found = {"format": forecast.FORMAT, "by": by, "recipes": figures, "chosen": figures[best]["name"]}
    found |= forecast.what_to_expect(figures, of_best) | {"final": final.name}
    found["caveats"] = [{"left_out": own["target"], **caveat} for own in of_best for caveat in own["caveats"]]
    force = arguments.force or upgrade.is_same_forecast(out / forecast.NAME, found)
    OutputFile(out / forecast.NAME, "json", force).write(json.dumps(found, indent=2).encode())
    print(*_lines(found, figures[best]), sep="\n", flush=True)

    run_or_fail(candidates[best].runs[:1], [final], 1)
    print(f"\n{summary(final.result() or {}, str(out / final.name), is_forecast=True)}")


def _lines(found: dict[str, Any], chosen: dict[str, Any]) -> Iterator[str]:
    from fastdg.run.formats import POOLED_FIGURES

    figure, domains = POOLED_FIGURES.get(found["by"], found["by"]), list(chosen["by_domain"])
    rows = [["recipe", *domains, "mean", "source validation"]]
    for own in found["recipes"]:
        values = *(own["by_domain"][name] for name in domains), own["mean"], own["source_validation"]
        rows.append([own["name"], *(f"{value:.1%}" for value in values)])
    yield from (f"The {figure} on each domain, when it is left out:", *aligned(rows), "")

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
