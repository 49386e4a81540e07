"""`fastdg sweep CONFIG [key=a,b …] out=DIR`"""

import argparse
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from fastdg.cli.arguments import SELECTION_RULES, AddParser
from fastdg.common.errors import TrainingError, UserError, check_range, counted, suggest
from fastdg.common.paths import user_path
from fastdg.sweep.recipes import SPACES, Grid, Recipe, load_recipe, parse_grid, sweep_names

if TYPE_CHECKING:
    from fastdg.sweep.prepared import Sweep


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "sweep",
        help="train the runs of a table",
        description="Train every combination of the lists, with each domain as the target unless data.target is given.",
        epilog=fill(f"shipped sweeps: {', '.join(sweep_names())}", subsequent_indent="  ")
        + "\n\nexamples:\n  fastdg sweep pacs method=erm,teach_dcaug dcaug.lam=0.2,0.5 seed=0,1,2 out=runs/pacs"
        + "\n  fastdg sweep pacs method=erm,coral 'optim.lr=loguniform(1e-5,1e-4)' --trials 20 out=runs/search"
        + "\n\nThe same command does only what is missing.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_sweep_arguments(parser)
    about = "a random search: trial 0 is the defaults, and the others draw their settings"
    parser.add_argument("--trials", metavar="N", type=int, help=about)
    about = "what a search draws besides your distributions. Default: shipped, which is DomainBed's where it has one. "
    about += "swad needs no --trials: it tries SWAD's 18 settings on the first seed, and the best on the others"
    parser.add_argument("--space", choices=SPACES, help=about)
    parser.add_argument("--halving", action="store_true", help="stop the poorer trials early, by source validation")
    about = "the rule that the report will use. Only leave_one_out needs further runs"
    parser.add_argument("--select", choices=SELECTION_RULES, default="source", help=about)
    parser.add_argument("--forget", action="store_true", help="drop earlier commands' runs that have no folder")
    parser.add_argument("--only", metavar="CONFIG", action="append", help="of a sweep file's configs, such as pacs")
    parser.add_argument("--data", metavar="DIR", type=user_path, help="the folder that holds the configs' data sets")
    about = "submit a job array, with sbatch's options: --slurm partition=gpu,time=600"
    parser.add_argument("--slurm", metavar="OPTIONS", nargs="?", const="", help=about)
    parser.set_defaults(run=run)


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a run's config or a sweep file, or the name of a shipped one")
    parser.add_argument("settings", metavar="key=a,b", nargs="*", default=[], help="keys and their values, and out=DIR")
    parser.add_argument("--dry-run", action="store_true", help="list the runs, say how long they take, and start none")
    parser.add_argument("--list", action="store_true", help="only list them, which is quicker")
    parser.add_argument("--per-gpu", metavar="N", type=int, default=1, help="runs at once on each GPU, or on the CPU")
    parser.add_argument("--keep-checkpoints", action="store_true", help="so that a finished run can be trained on")


def run(arguments: argparse.Namespace) -> None:
    from fastdg.sweep.plan import plan_runs
    from fastdg.sweep.prepared import prepare

    grid, out = grid_and_folder(arguments, "a sweep")
    if arguments.slurm is not None:
        from fastdg.sweep import slurm

        options = slurm.parse_options(arguments.slurm)
    check_range("--trials", arguments.trials, 1)
    recipe = _chosen_recipe(arguments.config, arguments.only, "data.root" in grid)
    recipe = replace(recipe, trials=arguments.trials or recipe.trials, space=arguments.space or recipe.space)
    runs = plan_runs(recipe, grid, arguments.data, leave_one_out=arguments.select == "leave_one_out")
    starts_none = arguments.dry_run or arguments.list
    sweep = prepare(runs, out, starts_none, arguments.forget, arguments.halving, arguments.keep_checkpoints)
    if starts_none:
        print_plan(sweep, arguments, is_here=arguments.slurm is None)
    elif arguments.slurm is not None:
        fresh = slurm.submit_missing(sweep, out, options)
        queued = len(sweep.left) - fresh
        print(
            f"submitted {counted(fresh, 'run')}, and {queued} {'was' if queued == 1 else 'were'} already in the queue"
        )
        _print_caveats(out)
    else:
        try:
            sweep.train(arguments.per_gpu)
        except TrainingError:
            _print_caveats(out)
            raise
        _print_caveats(out)
        rule = "" if arguments.select == "source" else f" --select {arguments.select}"
        done = "the run is done" if len(runs) == 1 else f"all {len(sweep.jobs)} runs are done"
        if lost := len(sweep.jobs) - len(sweep.schedule.done):
            done = f"the sweep is done, and {lost} of its {len(sweep.jobs)} runs diverged or stopped early"
        print(f"{done}. For the table: fastdg report {shlex.quote(str(out))}{rule}")


def grid_and_folder(arguments: argparse.Namespace, what: str) -> tuple[Grid, Path]:
    grid = parse_grid(arguments.settings)
    if not any(out := grid.pop("out", ())):
        raise UserError(f"{what} needs a folder. Add out=DIR.")
    check_range("--per-gpu", arguments.per_gpu, 1)
    return grid, user_path(",".join(out))


def print_plan(sweep: "Sweep", arguments: argparse.Namespace, is_here: bool = True) -> None:
    """The list comes first, since the estimate takes a while."""
    for job in sweep.jobs:
        print(f"{sweep.state_of(job):<7}{job.name}")
    sys.stdout.flush()
    if sweep.left and not arguments.list:
        from fastdg.sweep.estimate import say_estimate

        say_estimate(sweep, sweep.slots(arguments.per_gpu) if is_here else None)


def _print_caveats(out: Path) -> None:
    """Of all the runs in the folder, as a report will take them all."""
    from fastdg.report.caveats import warnings_of
    from fastdg.report.runs import find_runs
    from fastdg.report.study import studies

    for study in studies(find_runs(out), []):
        for warning in warnings_of(study):
            print(f"caveat: {study.name}: {warning}")


def _chosen_recipe(source: str, only: list[str] | None, one_root: bool) -> Recipe:
    """The sweep, with just the configs that --only names."""
    if source.startswith(("dcaug_", "sfa_")) and source not in sweep_names() and not Path(source).exists():
        raise UserError(f"unknown sweep '{source}'. {suggest(source, sweep_names())}")
    recipe = load_recipe(source)
    names = {Path(config).stem: config for config in recipe.configs}
    if unknown := [name for name in only or () if name not in names]:
        raise UserError(f"--only {unknown[0]} is not one of this sweep's configs. {suggest(unknown[0], names)}")
    configs = [config for name, config in names.items() if not only or name in only]
    if one_root and len(configs) > 1:
        cure = "Use --data DIR, or --only CONFIG"
        raise UserError(f"this sweep has {len(configs)} data sets, and data.root is one. {cure}.")
    return replace(recipe, configs=configs)
