"""Sweeps of real processes."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from statistics import fmean

import pytest
from filelock import FileLock

from fastdg.cli import main
from tests.conftest import SHARED
from tests.support.jobs import PATIENCE, until
from tests.support.runs import CHECKOUT, metrics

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
    assert main(arguments) == 1
    told = capsys.readouterr().err
    assert "2 of 4 runs failed" in told and told.count("which is not finite") == 4
    assert "resuming" in (first / "log.txt").read_text() and [
        line["step"] for line in metrics(first) if "loss" in line
    ] == list(range(1, 151))

    logs = {file: file.read_bytes() for file in out.rglob("log.txt")}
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


# What sbatch, srun and squeue do for an array, on this machine. The script that they run is submitit's own.
SLURM = {
    "sbatch": 'cp "$1" "$HOME/script"; echo "Submitted batch job 77"',
    "srun": 'while [[ $1 == --* ]]; do [[ $1 == --unbuffered ]] || shift; shift; done; exec "$@"',
    "squeue": 'cat "$HOME/queue"',
    "scontrol": 'echo "$@" >> "$HOME/controlled"',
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
        for option in ("array=0-3%2", "partition=a,b", "time=30", "account=lab", "gpus-per-node=1")
    )

    task = {"JOB_ID": "79", "ARRAY_JOB_ID": "77", "ARRAY_TASK_ID": "2", "NTASKS": "1", "PROCID": "0", "LOCALID": "0"}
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
    assert (tmp_path / "controlled").read_text() == "requeue 77_2\n" and list(out.glob("*/erm/pen/seed0/checkpoints/*"))

    (tmp_path / "queue").write_text("77_1\n77_2\n")
    assert main(arguments) == 0 and "submitted 2 runs, and 2 were already in the queue" in capsys.readouterr().out
