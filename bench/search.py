"""`python -m bench.search DOMAINBED MNIST`: the wall time of a random search, up to its table, beside DomainBed's own.

All get ERM on one target of a part of RotatedMNIST, with the same network, trials and batches, on the same cores.
DomainBed's code is unchanged, and is given only the runs that source validation needs.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import stdev
from tempfile import TemporaryDirectory
from typing import Any

from bench import machine
from bench.table import Figure, Row, markdown
from fastdg.common.atomic import write_atomically
from fastdg.config import load_config
from fastdg.data.layouts.mnist import read_idx
from fastdg.report.runs import Entry, find_runs
from fastdg.report.study import studies
from fastdg.runtime.device import choose_runtime
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.recipes import load_recipe

IMAGES, STEPS, EVERY, BATCH, BATCHES = 70_000, 5001, 100, 64, (8, 512)  # the protocol's
DOMAINS, TARGET = 6, 0  # 0 is both its angle and its number
POLL = 0.1  # seconds

THEIR_SWEEP = """
import json, sys
from domainbed import command_launchers
from domainbed.scripts import sweep

data, out, seed, steps, every, batches, target = json.loads(sys.argv[1])
every_run = sweep.make_args_list(
    seed + 1, ["RotatedMNIST"], ["ERM"], 0, len(batches), steps, data, "domain_generalization", 0.2, True, None
)
wanted = [run for run in every_run if run["test_envs"] == [target] and run["trial_seed"] == seed]
for run in wanted:
    run.update(checkpoint_freq=every, hparams=json.dumps({"batch_size": batches[run["hparams_seed"]]}))
sweep.Job.launch([sweep.Job(run, out) for run in wanted], command_launchers.REGISTRY["local"])
"""


@dataclass(frozen=True)
class Shortened:
    """Fewer steps, and every batch divided by `shrink`. The ratio of evaluated to trained images stays."""

    steps: int
    shrink: int

    @property
    def every(self) -> int:
        """`--halving` judges at an evaluation. These fall at a ninth and a third of a run, as the protocol's do."""
        return math.ceil(self.steps / 9)

    @property
    def images(self) -> int:
        evaluated = IMAGES * evaluations(STEPS, EVERY) * self.steps / STEPS / self.shrink
        return round(evaluated / evaluations(self.steps, self.every))


@dataclass
class Cost:
    seconds: float = 0
    starting: float = 0  # the part of those before a run's first step
    peak_bytes: int = 0


def evaluations(steps: int, every: int) -> int:
    """DomainBed's, after its first and its last step too."""
    return math.ceil((steps - 1) / every) + 1


def write_part(mnist: Path, root: Path, images: int) -> None:
    for part, count in (("train", images - images // 7), ("t10k", images // 7)):
        for name, dimensions in (("images", 3), ("labels", 1)):
            values = read_idx(mnist, f"{part}-{name}", dimensions)[:count]
            header = b"".join(number.to_bytes(4) for number in (0x800 + dimensions, *values.shape))
            write_atomically(root / f"MNIST/raw/{part}-{name}-idx{dimensions}-ubyte", header + values.tobytes())


def write_sweep(folder: Path, short: Shortened, trials: int, seed: int) -> Path:
    """JSON is YAML too."""
    low, high = (size // short.shrink for size in BATCHES)
    keys = {"data.root": str(folder / "data"), "data.target": TARGET, "seed": seed, "train.steps": short.steps}
    keys |= {"train.eval_every": short.every, "data.batch_per_domain": BATCH // short.shrink}
    arm = {"grid": {"data.batch_per_domain": f"loguniform({low},{high - 1})"}}
    recipe = {"configs": ["rotated_mnist"], "trials": trials, "grid": keys, "arms": [arm]}
    write_atomically(folder / "search.yaml", json.dumps(recipe).encode())
    return folder / "search.yaml"


def memory_in_use() -> int:
    """The whole machine's, which counts a page that forked loaders share once, and costs them nothing to read."""
    found = re.findall(r"^(?:AnonPages|Shmem|PageTables):\s*(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return 1024 * sum(map(int, found))


def timed(commands: list[list[Any]], log: Path, is_starting: Callable[[], bool], **environment: str) -> Cost:
    cost, before = Cost(), memory_in_use()
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with log.open("ab") as file:
        for number, command in enumerate(commands):
            words, last = [sys.executable, *map(str, command)], time.perf_counter()
            with subprocess.Popen(words, stdout=file, stderr=file, env=os.environ | environment) as process:
                while process.poll() is None:
                    time.sleep(POLL)
                    passed, last = time.perf_counter() - last, time.perf_counter()
                    cost.seconds += passed
                    cost.starting += passed * (number > 0 or is_starting())  # a report is all start-up
                    cost.peak_bytes = max(cost.peak_bytes, memory_in_use() - before)
            if process.returncode:
                raise SystemExit(f"a command has failed:\n{log.read_text()[-3000:]}")
    return cost


def ours(sweep: Path, out: Path, *options: str) -> tuple[Cost, Entry]:
    """With an empty cache, so it also makes the images."""

    def is_starting() -> bool:
        logs = b"".join(file.read_bytes() for file in out.glob("*/*/*/*/log.txt"))
        return logs.count(b"erm with mnist_cnn on") == logs.count(b"saved in") + logs.count(b"paused after")

    commands = [["-m", "fastdg", "sweep", sweep, f"out={out}", *options], ["-m", "fastdg", "report", out]]
    cost = timed(commands, out.with_suffix(".log"), is_starting, XDG_CACHE_HOME=str(out.with_suffix(".cache")))
    ((group,),) = (study.groups for study in studies(find_runs(out), []))
    (chosen,) = group.chosen(str(TARGET)).values()
    return cost, chosen


def theirs(
    checkout: Path, folder: Path, short: Shortened, seed: int, trials: list[dict[str, Any]]
) -> tuple[Cost, float]:
    out, batches = folder / "domainbed", [keys["data.batch_per_domain"] for keys in trials]

    def is_starting() -> bool:
        return len(list(out.glob("*/results.jsonl"))) == len(list(out.glob("*/done")))

    given = json.dumps([str(folder / "data"), str(out), seed, short.steps, short.every, batches, TARGET])
    commands: list[list[Any]] = [
        ["-c", THEIR_SWEEP, given],
        ["-m", "domainbed.scripts.collect_results", "--input_dir", out],
    ]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    cost = timed(commands, log := folder / "domainbed.log", is_starting, PYTHONPATH=path)

    runs = [[json.loads(line) for line in (done.parent / "results.jsonl").open()] for done in out.glob("*/done")]
    rates = {run[0]["args"]["hparams_seed"]: run[0]["hparams"]["lr"] for run in runs}
    if not all(math.isclose(rates.get(trial, 0), keys["optim.lr"], rel_tol=1e-6) for trial, keys in enumerate(trials)):
        raise SystemExit(f"DomainBed has not finished the same trials:\n{log.read_text()[-3000:]}")
    # A run's first record comes after its first step and evaluation, which are no start-up.
    stepping = sum(now["step_time"] * (now["step"] - then["step"]) for run in runs for then, now in pairwise(run))
    evaluating = (cost.seconds - cost.starting - stepping) / (len(runs[0]) - 1)
    cost.starting -= evaluating + sum(run[0]["step_time"] for run in runs)
    row = re.search(r"^ERM\s+([\d.]+) \+/-", log.read_text(), re.MULTILINE)
    assert row is not None
    return cost, float(row[1])


def other_seeds(chosen: Entry, out: Path, seed: int) -> list[float]:
    """The target's accuracy with the chosen setting, in that seed and two more."""
    command = ["-m", "fastdg", "sweep", chosen.folder / "config.yaml", f"data.target={TARGET}", f"out={out}"]
    timed([[*command, f"seed={seed + 1},{seed + 2}"]], out.with_suffix(".log"), lambda: False)
    return [100 * run.result["target_accuracy"] for run in (chosen, *find_runs(out))]


def trial_of(run: Entry) -> int:
    return max((draw.trial for draw in run.draws), default=0)


def trial_by_trial(folder: Path) -> Row:
    """Each trial's accuracy on the target, at the step that source validation chose. One short run is mostly noise."""
    ours = {trial_of(run): run.result for run in find_runs(folder / "whole")}
    theirs = {}
    for file in folder.glob("domainbed/*/results.jsonl"):
        lines = map(json.loads, file.read_bytes().splitlines())
        best = max(lines, key=lambda line: sum(line[f"env{each}_out_acc"] for each in range(DOMAINS) if each != TARGET))
        theirs[best["args"]["hparams_seed"]] = best[f"env{TARGET}_in_acc"]
    figures = [Figure("DomainBed", [100 * theirs[trial] for trial in sorted(theirs)], "%")]
    figures.append(Figure("fastdg", [100 * ours[trial]["target_accuracy"] for trial in sorted(theirs)], "%"))
    return Row("every trial on the target", figures)


def row_of(name: str, cost: Cost, accuracy: float, baseline: Cost) -> Row:
    without_start = (baseline.seconds - baseline.starting) / (cost.seconds - cost.starting)
    figures = [Figure("wall time", [cost.seconds], "s"), Figure("of which start-up", [cost.starting], "s")]
    figures += [Figure("over DomainBed", [baseline.seconds / cost.seconds], "×")]
    figures += [Figure("without start-up", [without_start], "×"), Figure("peak memory", [cost.peak_bytes / 1e9], "GB")]
    return Row(name, [*figures, Figure("the chosen trial on the target", [accuracy], "%")])


def run(arguments: argparse.Namespace, folder: Path) -> None:
    short, seed = Shortened(arguments.steps, arguments.shrink), arguments.seed
    runtime = choose_runtime(load_config("rotated_mnist").train)
    about = machine.describe(runtime) | {"domainbed": machine.commit_of(arguments.domainbed), "seed": seed}
    about |= asdict(short) | {"evaluated_every": short.every, "images": short.images}
    write_part(arguments.mnist, folder / "data", short.images)
    sweep = write_sweep(folder, short, arguments.trials, seed)
    trials = [run.keys for run in plan_runs(load_recipe(str(sweep)), {}, None)]
    about["trials"] = [{key: keys[key] for key in ("optim.lr", "data.batch_per_domain")} for keys in trials]
    rows: list[Row] = []
    rates = []  # before and after each search, to show a machine whose speed drifts

    def noting(name: str, cost: Cost, found: Any) -> tuple[Cost, Any]:
        rates.append(machine.matrix_rate(runtime, rounds=5) / 1e9)
        print(f"{name}: {cost}", file=sys.stderr)
        return cost, found

    def add(row: Row) -> None:
        """The file is written as the figures come, since this takes hours."""
        rows.append(row)
        found = about | {"rows": list(map(asdict, rows)), "matrix_gflops": rates}
        write_atomically(arguments.out, json.dumps(found, indent=1, ensure_ascii=False).encode())

    def compared(name: str, cost: Cost, chosen: Entry) -> Row:
        row = row_of(name, cost, 100 * chosen.result["target_accuracy"], baseline)
        row.what_ran["chosen trial"] = trial_of(chosen)
        return row

    rates.append(machine.matrix_rate(runtime, rounds=5) / 1e9)
    halved = noting("halving", *ours(sweep, folder / "halving", "--halving"))
    baseline, accuracy = noting("DomainBed", *theirs(arguments.domainbed, folder, short, seed, trials))
    add(row_of("DomainBed", baseline, accuracy, baseline))
    add(compared("fastdg, `--halving`", *halved))
    whole, chosen = noting("every trial", *ours(sweep, folder / "whole"))
    add(compared("fastdg", whole, chosen))
    add(trial_by_trial(folder))
    seeds = other_seeds(chosen, folder / "seeds", seed)
    noise = [Figure("", seeds, "%"), Figure("standard deviation", [stdev(seeds)], "points")]
    add(Row("the full search's choice, in three seeds", noise))
    if runtime.precision != "fp32":  # DomainBed's precision, and all that some CPUs have
        in_fp32 = noting("fp32", *ours(sweep, folder / "fp32", "train.precision=fp32", "--halving"))
        add(compared("fastdg, `--halving`, in fp32", *in_fp32))
    print(f"{len(trials)} trials of {short.steps} steps on {short.images:,} images\n\n{markdown(rows)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.search", description="Time a search beside DomainBed's.")
    parser.add_argument("domainbed", type=Path, help="a checkout of DomainBed, whose requirements are installed")
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four files")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=301)
    parser.add_argument("--shrink", type=int, choices=[1, 2, 4, 8], default=1, help="divide every batch by this")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the runs, which then stay")
    parser.add_argument("--out", type=Path, default=Path("runs/search.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} exists, and its runs would not be trained again")
    with TemporaryDirectory(prefix="fastdg-bench-") as folder:
        run(arguments, (arguments.keep or Path(folder)).absolute())


if __name__ == "__main__":
    main()
