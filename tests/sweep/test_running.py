"""Sweeps of real processes."""

import csv
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from statistics import fmean

import pytest
from filelock import FileLock

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.recipe import weights
from fastdg.report.probe import Probe
from fastdg.report.runs import find_runs
from fastdg.sweep import slurm
from fastdg.sweep.plan import plan_runs
from fastdg.sweep.prepared import prepare
from fastdg.sweep.recipes import Recipe, parse_grid
from tests.conftest import SHARED
from tests.support.jobs import PATIENCE, until
from tests.support.runs import CHECKOUT, metrics, outcome_of

SMALL = "data.image_size=16 data.batch_per_domain=4 train.device=cpu data.backend=torch train.log_every=1"


@pytest.fixture
def root(digits, tmp_path):
    """digits4 where it is there."""
    if not (SHARED / "digits4.tar.gz").exists():
        return digits
    with tarfile.open(SHARED / "digits4.tar.gz") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    return next((tmp_path / "data").iterdir())


@pytest.mark.slow
def test_a_sweep_is_killed_and_restarted_and_its_report_is_its_runs(root, tmp_path, capsys, request):
    out, target = tmp_path / "out", sorted(path.name for path in root.iterdir() if path.is_dir())[1]
    lists = f"method=erm data.target={target} seed=0,1 optim.lr=1e-3,1e30 optim.name=sgd train.steps=150"
    arguments = ["sweep", "demo", f"data.root={root}", f"out={out}", *f"{SMALL} {lists}".split(), "--per-gpu", "2"]
    with subprocess.Popen(
        [sys.executable, "-m", "fastdg", *arguments], cwd=CHECKOUT, stderr=subprocess.DEVNULL
    ) as sweep:
        until(lambda: any(file.stat().st_size for file in out.glob("*/*0.001/*/seed0/metrics.jsonl")) or sweep.poll())
        sweep.kill()
    (first,) = out.glob("*/*0.001/*/seed0")
    until(lambda: "stopped by SIGTERM" in (first / "log.txt").read_text())
    with FileLock(first / ".lock", timeout=PATIENCE):
        assert main(["report", str(out)]) == 0 and "missing 2 of 2" in capsys.readouterr().out

    request.getfixturevalue("warm_starts")  # only now, since the runs above had to see their parent die
    assert main(arguments) == 0 and capsys.readouterr().err.count("diverged at step") in (1, 2)
    assert len(list(out.rglob("stopped.json"))) == 2
    assert "resuming" in (first / "log.txt").read_text() and [
        line["step"] for line in metrics(first) if "loss" in line
    ] == list(range(1, 151))

    logs = {file: file.read_bytes() for file in out.rglob("log.txt")}
    assert main(arguments) == 0 and "2 are done, and 2 diverged" in capsys.readouterr().err
    assert (
        main([argument.replace(",1e30", "") for argument in arguments]) == 0
        and "all 2 runs are done" in capsys.readouterr().out
    )
    assert main([argument.replace(",1e30", "").replace("seed=0,1", "seed=0") for argument in arguments]) == 0
    one_run = capsys.readouterr()
    assert "1 run, of which 1 is done" in one_run.err and "the run is done" in one_run.out
    assert {file: file.read_bytes() for file in out.rglob("log.txt")} == logs

    assert main(["report", str(out), "--format", "csv", "--by", "optim.lr"]) == 0
    rows = {
        (row["measure"], row["method"], row["target"]): row
        for row in csv.DictReader(io.StringIO(capsys.readouterr().out))
    }
    for measure, field in (("out of domain", "target_accuracy"), ("in domain", "val_accuracy")):
        a, b = (100 * json.loads(file.read_text())[field] for file in out.rglob("result.json"))
        row, failed = (rows[measure, f"erm, optim.lr={rate}", target] for rate in (0.001, 1e30))
        assert [float(row["mean"]), float(row["standard_error"])] == pytest.approx(
            [fmean([a, b]), abs(a - b) / 2], abs=0.051
        )
        assert (failed["mean"], failed["missing_seeds"]) == ("", "2")
    assert main(["report", str(out)]) == 0
    table = capsys.readouterr().out
    assert "missing" not in table and "erm: 2 of 4 runs diverged" in table

    # Without another setting to lose to, it is a failure, and is tried again.
    assert main([argument.replace("1e-3,", "") for argument in arguments]) == 1
    told = capsys.readouterr().err
    assert "2 of 2 runs failed" in told and told.count("which is not finite") == told.count("diverged at step") == 2


CRASHING = """
import os, signal, torch
from fastdg import Objective

class Crashing(Objective):
    def loss(self, features, head, batch):
        print("process", os.getpid())
        if self.fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fate == "full":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().loss(features, head, batch)

    def __init__(self, setup, fate):
        super().__init__(setup)
        self.fate = fate
"""


@pytest.mark.slow
def test_a_worker_takes_run_after_run_and_a_crash_costs_only_its_own(digits, tmp_path, capsys, warm_starts):
    (tmp_path / "crashing.py").write_text(CRASHING)
    keys = f"{SMALL} method=erm data.root={digits} data.target=pen train.steps=2"
    keys += f" objective.name={tmp_path}/crashing.py:Crashing"
    assert main(["sweep", "demo", *keys.split(), "objective.options.fate=a,b,killed,c,full,d", f"out={tmp_path}"]) == 1
    told = capsys.readouterr().err
    assert "2 of 6 runs failed" in told and "killed by SIGKILL" in told and "out of memory" in told
    folders = {run.keys["objective.options"]["fate"]: run.folder for run in find_runs(tmp_path) if run.result}
    a, b, c, d = (set(re.findall(r"process \d+", (each / "log.txt").read_text())) for each in folders.values())
    assert a == b and len(a | c | d) == 3
    assert main(["train", str(folders["b"] / "config.yaml"), f"out={tmp_path}/alone"]) == 0
    assert outcome_of(tmp_path / "alone") == outcome_of(folders["b"])


@pytest.mark.slow
def test_two_sweeps_on_one_folder_share_its_runs(digits, tmp_path, warm_starts):
    command = [
        sys.executable,
        "-m",
        "fastdg",
        "sweep",
        "demo",
        f"data.root={digits}",
        f"out={tmp_path}",
        *SMALL.split(),
    ]
    command += ["method=dcaug_label,teach_dcaug", "train.steps=4", "data.target=pen,neon"]
    sweeps = [subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert all("all 4 runs are done" in sweep.communicate()[0] and sweep.returncode == 0 for sweep in sweeps)
    logs = "".join(file.read_text() for file in tmp_path.rglob("log.txt"))
    assert (logs.count("step 1/4"), logs.count("saved in"), logs.count("error")) == (2, 4, 0)

    assert not list(tmp_path.rglob("checkpoints"))
    assert Probe(find_runs(tmp_path)[0]).dcaug  # which the report's figures need


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sweep", "forecast"])
def test_changed_data_is_refused_before_any_run_starts(digits, tmp_path, capsys, warm_starts, command):
    root = shutil.copytree(digits, tmp_path / "data")
    keys = ["demo", f"data.root={root}", *SMALL.split(), "method=erm", "train.steps=1"]
    assert main(["sweep", *keys, "data.target=[pen]", f"out={tmp_path}/held-out"]) == 0
    next((root / "neon/0").iterdir()).unlink()
    out = tmp_path if command == "forecast" else tmp_path / "held-out"
    assert main([command, *keys, f"out={out}"]) == 2 and "have changed since" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("log.txt"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "method=erm,dcaug_label,teach_dcaug train.steps=4",
        "method=erm optim.lr=1e-5,1e-4,1e-3,3e-3,1e-2 train.steps=9 train.eval_every=1 --halving --keep-checkpoints",
    ],
)
def test_a_dry_run_gives_the_disk_that_the_sweep_then_takes(digits, tmp_path, capsys, warm_starts, words):
    keys = f"{SMALL} data.root={digits} data.target=pen {words}"
    command = ["sweep", "demo", *keys.split(), f"out={tmp_path}/out"]
    assert main([*command, "--dry-run"]) == 0 and not (tmp_path / "out").exists()
    said = re.search(r"will take .*\d \w+ here.* It needs .* leaves ([\d.]+) MB", capsys.readouterr().err)
    assert main(command) == 0
    taken = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert 1e6 * float(said[1]) == pytest.approx(taken, rel=0.1)


# What sbatch, srun and squeue do for an array, on this machine. The script that they run is submitit's own.
SLURM = {
    "sbatch": 'cp "$1" "$HOME/script"; echo "Submitted batch job 77"',
    "srun": 'while [[ $1 == --* ]]; do [[ $1 == --unbuffered ]] || shift; shift; done; exec "$@"',
    "squeue": 'cat "$HOME/queue"',
    "scontrol": '[[ $1 == show ]] && echo "MaxArraySize            = 3" || echo "$@" >> "$HOME/controlled"',
}


@pytest.mark.slow
def test_a_slurm_array(digits, tmp_path, monkeypatch, capsys):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    out = tmp_path / "out"
    arguments = [
        "sweep",
        "demo",
        f"data.root={digits}",
        f"out={out}",
        *SMALL.split(),
        "method=erm",
        "train.steps=99999",
    ]
    arguments += ["--slurm", "partition=a,b,time=30,array-parallelism=2,account=lab"]
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        assert main(arguments) == 2 and "needs sbatch" in capsys.readouterr().err
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(arguments) == 0 and "submitted 4 runs" in capsys.readouterr().out
    script = (tmp_path / "script").read_text()
    assert all(
        f"#SBATCH --{option}\n" in script
        for option in ("array=0-1%2", "partition=a,b", "time=30", "account=lab", "gpus-per-node=1")
    )

    task = {"JOB_ID": "79", "ARRAY_JOB_ID": "77", "ARRAY_TASK_ID": "1", "NTASKS": "1", "PROCID": "0", "LOCALID": "0"}
    with subprocess.Popen(
        ["bash", "-c", script.replace("\nsrun", "\nexec srun")],
        cwd=CHECKOUT,
        env=os.environ | {f"SLURM_{k}": v for k, v in task.items()},
    ) as job:
        try:
            until(
                lambda: (
                    any(file.stat().st_size for file in out.glob("*/erm/pen/seed0/metrics.jsonl"))
                    or job.poll() is not None
                )
            )
        finally:
            children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            for process in (*children, job.pid):  # the warning of the time limit
                os.kill(int(process), signal.SIGUSR2)
    assert (tmp_path / "controlled").read_text() == "requeue 77_1\n" and list(out.glob("*/erm/pen/seed0/checkpoints/*"))

    (tmp_path / "queue").write_text("77_1\n")
    assert main(arguments) == 0 and "submitted 2 runs, and 2 were already in the queue" in capsys.readouterr().out

    # A task trains all its runs, and there are no more tasks than Slurm allows.
    arguments[3], arguments[-1] = f"out={tmp_path}/short", "runs_per_task=1"
    assert main([*arguments, "train.steps=1", "seed=0,1"]) == 0
    script = (tmp_path / "script").read_text()
    assert "#SBATCH --array=0-2%" in script
    environment = os.environ | {f"SLURM_{k}": v for k, v in task.items()}
    subprocess.run(["bash", "-c", script], cwd=CHECKOUT, env=environment, check=True)
    assert len(list(tmp_path.glob("short/*/*/*/*/result.json"))) == 3


def test_slurm_keeps_together_the_runs_that_wait_for_one_another(digits, tmp_path):
    def tasks(settings, **options):
        runs = plan_runs(Recipe(["demo"]), parse_grid([f"data.root={digits}", *settings.split()]), None)
        sweep = prepare(runs, tmp_path, dry_run=True, **options)
        return [len(jobs) for jobs in slurm._tasks(sweep.schedule, sweep.left, 1, 1000)]

    assert tasks("method=erm optim.lr=1e-3,1e-4,1e-5") == [1] * 12
    assert tasks("method=erm optim.lr=1e-3,1e-4,1e-5", halving=True) == [3] * 4
    assert tasks("method=dcaug_label,teach_dcaug optim.lr=1e-3,1e-4", halving=True) == [4] * 4


def test_the_weights_that_are_fetched_for_nodes_without_a_network():
    def names(config, settings):
        return list(weights._published(load_config(config, ["data.root=x", *settings.split()])))

    assert names("pacs", "method=dcaug_domain") == ["resnet50.tv_in1k", "resnet18.tv_in1k"]
    assert names("pacs", "model.pretrained=false") == []
    assert [name.split("_")[1] for name in names("auto", "train.minutes=5")] == ["base", "small"]
