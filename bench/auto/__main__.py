"""`python -m bench.auto data.root=ROOT,ROOT2 [key=a,b …]`: the accuracy of `auto` and of its rivals on several sets.

The runs are those of the sweep `auto_confirm`. Each starts from an empty cache, as a user's first run does, unless
they are to share one. Each is added to the file when it ends, and the same command does the rest.
"""

import argparse
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

from huggingface_hub.constants import HF_HUB_CACHE

from bench import machine
from bench.auto.records import Case, Record, read_records, write_records
from bench.auto.summary import table
from bench.command import cost_of
from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError, suggest
from fastdg.config.loading import load_quietly
from fastdg.recipe.weights import fetch_weights
from fastdg.run import Run
from fastdg.runtime.device import choose_runtime
from fastdg.sweep.jobs import PlannedRun
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import Grid, load_recipe, parse_grid

SWEEP = "auto_confirm"
IN_OTHER_FIELDS = ("data.root", "data.target", "seed", "train.minutes", "method")


def measure(case: Case, run: PlannedRun, cache: Path | None) -> Record:
    with TemporaryDirectory(prefix="fastdg-bench-") as folder:
        out = Path(folder, "run")
        command = ["train", run.config, *run.arguments, f"out={out}"]
        cost = cost_of(*command, XDG_CACHE_HOME=str(cache.absolute() if cache else folder), HF_HUB_CACHE=HF_HUB_CACHE)
        result, keys = dict(Run(out).result), Run(out).keys
    probe = result["plain_probe"]
    return Record(
        **asdict(case),
        accuracy=round(100 * result["target_accuracy"], 3),
        probe_accuracy=probe and round(100 * probe["target"], 3),
        val_accuracy=round(100 * result["val_accuracy"], 3),
        minutes=None if cache else round(cost.seconds / 60, 2),
        peak_gb=round(cost.peak_bytes / 1e9, 2),
        model=result["model"],
        probed=keys["probe.images"],
        views=keys["probe.views"],
        steps=keys["train.stop_at"] or result["steps"],
        selected_step=result["selected_step"],
        loader=result["backend"],
        commit=machine.commit_of(Path(__file__).parent),
    )


def sample_of(root: Path, per_class: int, folder: Path) -> Path:
    """Links to that many files in each of ROOT/<domain>/<class>, which are the same ones on every machine."""
    sample = folder / f"{root.name}-{per_class}"
    for own in (each for each in root.glob("*/*") if each.is_dir()):
        (there := sample / own.relative_to(root)).mkdir(parents=True, exist_ok=True)
        for file in sorted(own.glob("[!.]*"), key=lambda file: (crc32(bytes(Path(file.name))), file.name))[:per_class]:
            if not (there / file.name).is_symlink():
                (there / file.name).symlink_to(file.absolute())
    return sample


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


def plan(grid: Grid, arms: list[str]) -> dict[Case, PlannedRun]:
    recipe = load_recipe(SWEEP)
    names = [str(arm.name) for arm in recipe.arms]
    if unknown := [name for name in arms if name not in names]:
        raise UserError(f"unknown arm '{unknown[0]}'. {suggest(unknown[0], names)}")
    if "out" in grid:
        raise UserError("the runs' folders are not kept, so there is no out=DIR. --out FILE names the file of figures.")
    recipe = replace(recipe, arms=[arm for arm in recipe.arms if arm.name in arms])
    planned = plan_runs(recipe, grid, None)
    hardware = _hardware_of(planned[0])
    runs = {_case_of(run, list(grid), hardware): run for run in planned}
    if len(runs) < len(planned):
        raise UserError("two folders of data.root have the same name, and a row needs one of its own.")
    if len({case.conditions for case in runs}) > 1:
        raise UserError("only data.root, data.target, seed and train.minutes can have several values here.")
    return runs


def measure_missing(runs: dict[Case, PlannedRun], out: Path, cache: Path | None) -> list[Record]:
    records = read_records(out) if out.exists() else []
    missing = {case: run for case, run in runs.items() if not any(record.is_of(case) for record in records)}
    fetch_weights(load_quietly(run.config, run.arguments) for run in missing.values())  # outside the runs' time
    for number, (case, run) in enumerate(missing.items(), 1):
        print(
            f"run {number} of {len(missing)}: {case.arm} on {case.data}/{case.target}, seed {case.seed}",
            file=sys.stderr,
        )
        records.append(measure(case, run, cache))
        write_records(out, records)
    return records


def main(argv: list[str] | None = None) -> int:
    about = "Measure `auto` and its rivals on several sets, with each domain left out in turn."
    parser = argparse.ArgumentParser("python -m bench.auto", description=about)
    parser.add_argument("settings", metavar="key=a,b", nargs="+", help="data.root, and any other keys as in a sweep")
    parser.add_argument(
        "--arms", nargs="+", metavar="ARM", default=["auto"], help=f"of the sweep {SWEEP}. Default: auto"
    )
    parser.add_argument("--per-class", type=int, metavar="N", help="take N images of each class of each domain")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="share frozen features there, and record no times")
    parser.add_argument("--out", type=Path, default=Path("runs/auto.jsonl"), help="default: %(default)s")
    arguments = parser.parse_intermixed_args(argv)
    try:
        grid, out = parse_grid(arguments.settings), arguments.out
        if out.suffix != ".jsonl":
            raise UserError(f"--out {out} must end in .jsonl.")
        if (count := arguments.per_class) and "data.root" in grid:
            grid["data.root"] = [str(sample_of(Path(root), count, out.with_suffix(""))) for root in grid["data.root"]]
        runs = plan(grid, arguments.arms)
        first, records = next(iter(runs)), measure_missing(runs, out, arguments.cache)
        # It takes in what earlier commands measured under the same conditions.
        summary = table([record for record in records if record.conditions == first.conditions])
        write_atomically(out.with_suffix(".md"), summary.encode())
        print(f"On {first.hardware}:\n\n{summary}")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except subprocess.CalledProcessError as error:  # the run has said why
        return error.returncode
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
