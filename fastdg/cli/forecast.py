"""`fastdg forecast CONFIG [key=a,b …] out=DIR`"""

import argparse
import json
import logging
from collections.abc import Iterator
from textwrap import fill
from typing import Any

from fastdg.cli.arguments import AddParser, check_range
from fastdg.cli.sweep import jobs_left, run_or_fail, sweep_folder
from fastdg.cli.train import summary
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError
from fastdg.common.text import aligned
from fastdg.sweep.manifest import editing_manifest, place, read_manifest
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
    run_or_fail(runs, left, arguments.per_gpu)

    results = {job.name: job.result() or {} for job in jobs}
    by = arguments.by or forecast.figure_to_compare(list(results.values()))
    figures = [candidate.figures(results, by) for candidate in candidates]
    best = max(range(len(figures)), key=lambda number: figures[number]["mean"])
    domain_keys = {key: values for key, values in (recipe.grid | grid).items() if key in forecast.DOMAIN_KEYS}
    final = forecast.final_job(candidates[best], domain_keys, out)
    found = {"format": forecast.FORMAT, "by": by, "recipes": figures, "chosen": figures[best]["name"]}
    found |= {"range": figures[best]["range"], "optimistic": len(figures) > 1, "final": final.name}
    found["caveats"] = [
        {"left_out": results[run.folder]["target"], **caveat}
        for run in candidates[best].runs
        for caveat in results[run.folder].get("caveats", ())
    ]
    write_atomically(out / forecast.NAME, json.dumps(found, indent=2).encode() + b"\n")
    print(*_lines(found, figures[best]), sep="\n", flush=True)

    run_or_fail(candidates[best].runs[:1], [final], 1)
    print(f"\n{summary(final.result() or {}, str(out / final.name), is_forecast=True)}")
    forecast.warn_of_other_backbones([results[run.folder] for run in candidates[best].runs], final.result() or {})


def _lines(found: dict[str, Any], chosen: dict[str, Any]) -> Iterator[str]:
    from fastdg.results.formats import POOLED_FIGURES

    figure, domains = POOLED_FIGURES.get(found["by"], found["by"]), list(chosen["by_domain"])
    rows = [["recipe", *domains, "mean", "source validation"]]
    for own in found["recipes"]:
        values = *(own["by_domain"][name] for name in domains), own["mean"], own["source_validation"]
        rows.append([own["name"], *(f"{value:.1%}" for value in values)])
    yield from (f"The {figure} on each domain, when it is left out:", *aligned(rows), "")

    low, high = found["range"]
    sentences = [
        f"On a new domain, expect {low:.1%} to {high:.1%} with {found['chosen']}.",
        f"If it is no stranger than these {len(domains)} are to one another, it has about 1 chance in "
        f"{len(domains) + 1} of doing worse than that, and as much of doing better.",
        "The final model has one domain more to learn from, which often helps.",
    ]
    if found["optimistic"]:
        sentences.append(f"The range is optimistic, because these very figures chose it from {len(rows) - 1} recipes.")
    yield from (fill(sentence, 120, break_on_hyphens=False) for sentence in sentences)
    yield from dict.fromkeys(f"caveat: without {each['left_out']}: {each['text']}" for each in found["caveats"])
