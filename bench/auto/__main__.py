"""`python -m bench.auto data.root=ROOT [key=a,b …]`: the accuracy, time and memory of `auto` and of its rivals.

The runs are those of the sweep `auto_confirm`. A sweep would share features among them, so here each starts from an
empty cache, as a user's first run does. Each is added to the file when it ends, and the same command does the rest.
"""

import argparse
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
from huggingface_hub.constants import HF_HUB_CACHE

from bench import machine
from bench.auto.records import Case, Record, read_records, write_records
from bench.auto.summary import chart, points_of, table
from bench.command import cost_of
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError, suggest
from fastdg.config.loading import load_quietly
from fastdg.config.sizing import AUTO
from fastdg.recipe.auto.for_device import BASE, SMALL
from fastdg.run import Run
from fastdg.runtime.device import choose_runtime
from fastdg.sweep.jobs import PlannedRun
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import load_recipe, parse_grid

SWEEP = "auto_confirm"
IN_OTHER_FIELDS = ("data.root", "data.target", "seed", "train.minutes", "method")


def measure(case: Case, run: PlannedRun) -> Record:
    _download(run)
    with TemporaryDirectory(prefix="fastdg-bench-") as folder:
        out = Path(folder, "run")
        command = ["train", run.config, *run.arguments, f"out={out}"]
        cost = cost_of(*command, XDG_CACHE_HOME=folder, HF_HUB_CACHE=HF_HUB_CACHE)
        result = dict(Run(out).result)
    return Record(
        **asdict(case),
        accuracy=round(100 * result["target_accuracy"], 3),
        val_accuracy=round(100 * result["val_accuracy"], 3),
        minutes=round(cost.seconds / 60, 2),
        peak_gb=round(cost.peak_bytes / 1e9, 2),
        model=result["model"],
        steps=result["steps"],
        selected_step=result["selected_step"],
        loader=result["backend"],
        commit=machine.commit_of(Path(__file__).parent),
    )


def _download(run: PlannedRun) -> None:
    """So that the run's time leaves that out."""
    if run.keys["model.pretrained"] is True:
        for name in (SMALL, BASE) if run.keys["model.name"] == AUTO else (str(run.keys["model.name"]),):
            timm.create_model(name, pretrained=True)


def _hardware_of(run: PlannedRun) -> str:
    about = machine.describe(choose_runtime(load_quietly(run.config, run.arguments).train))
    cores = f"{about['cores']} cores of {about['processor']} with {about['instructions']}"
    return f"{cores if about['device'] == 'CPU' else about['device']}, in {about['precision']}"


def _case_of(run: PlannedRun, given: list[str], hardware: str) -> Case:
    config = load_quietly(run.config, run.arguments)
    if not isinstance(config.data.target, str):
        raise UserError("each run needs one domain as its data.target. Leave that key out to take each in turn.")
    keys = " ".join(f"{key}={run.keys[key]}" for key in sorted(given) if key not in IN_OTHER_FIELDS)
    data = Path(str(config.data.root)).name
    return Case(data, hardware, keys, run.name, config.train.minutes, config.data.target, config.seed)


def plan(settings: list[str], arms: list[str] | None) -> dict[Case, PlannedRun]:
    recipe, grid = load_recipe(SWEEP), parse_grid(settings)
    names = [str(arm.name) for arm in recipe.arms]
    if unknown := [name for name in arms or () if name not in names]:
        raise UserError(f"unknown arm '{unknown[0]}'. {suggest(unknown[0], names)}")
    if "out" in grid:
        raise UserError("the runs' folders are not kept, so there is no out=DIR. --out FILE names the file of figures.")
    recipe = replace(recipe, arms=[arm for arm in recipe.arms if arm.name in (arms or names)])
    planned = plan_runs(recipe, grid, None)
    hardware = _hardware_of(planned[0])
    runs = {_case_of(run, list(grid), hardware): run for run in planned}
    if len({case.conditions for case in runs}) > 1:
        raise UserError("only data.target, seed and train.minutes can have several values here.")
    return runs


def measure_missing(runs: dict[Case, PlannedRun], out: Path) -> list[Record]:
    records = read_records(out) if out.exists() else []
    for number, (case, run) in enumerate(runs.items(), 1):
        if not any(record.is_of(case) for record in records):
            print(f"run {number} of {len(runs)}: {case.arm} on {case.target}, seed {case.seed}", file=sys.stderr)
            records.append(measure(case, run))
            write_records(out, records)
    return records


def summarise(cases: list[Case], records: list[Record], picture: Path) -> None:
    """Takes in the other arms, budgets and seeds that earlier commands measured under the same conditions."""
    first, targets = cases[0], sorted({case.target for case in cases})
    points = points_of([record for record in records if record.conditions == first.conditions], targets)
    write_atomically(picture, chart(points, first.hardware))
    print(f"{first.data} on {first.hardware}\n\n{table(points, targets)}\nThe plot is {picture}")


def main(argv: list[str] | None = None) -> int:
    about = "Measure the accuracy, time and memory of `auto` and of its rivals, on each domain in turn."
    parser = argparse.ArgumentParser("python -m bench.auto", description=about)
    parser.add_argument("settings", metavar="key=a,b", nargs="+", help="data.root, and any other keys as in a sweep")
    parser.add_argument("--arms", nargs="+", metavar="ARM", help=f"of the sweep {SWEEP}. Default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/auto.jsonl"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    try:
        if arguments.out.suffix != ".jsonl":
            raise UserError(f"--out {arguments.out} must end in .jsonl.")
        runs = plan(arguments.settings, arguments.arms)
        summarise(list(runs), measure_missing(runs, arguments.out), arguments.out.with_suffix(".svg"))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except subprocess.CalledProcessError as error:  # the run has said why
        return error.returncode
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
