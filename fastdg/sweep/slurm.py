"""Submits a sweep's jobs as one Slurm array, through submitit."""

import logging
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import submitit
from submitit.helpers import DelayedSubmission

from fastdg.common.errors import TrainingError, UserError, first_line
from fastdg.sweep.jobs import Job
from fastdg.sweep.manifest import editing_manifest, read_manifest

log = logging.getLogger(__name__)

DEFAULTS = {"job_name": "fastdg", "time": 240, "gpus_per_node": 1, "cpus_per_task": 8, "signal_delay_s": 120}
MOST_REQUEUES = 20


class Train:
    """One task. Shortly before its time limit, submitit calls `checkpoint` and puts it back in the queue.

    submitit stores queued tasks by the names of this class and of `Job`, so neither can be renamed or moved.
    """

    def __init__(self) -> None:
        self._running: subprocess.Popen[bytes] | None = None

    def __call__(self, job: Job) -> None:
        self._running = job.start({})
        if self._running.wait():
            raise TrainingError(job.last_message())

    def checkpoint(self, job: Job) -> DelayedSubmission:
        if self._running:
            self._running.terminate()
            os.waitpid(self._running.pid, 0)  # `wait` is under way below this signal handler, and holds its lock
        return DelayedSubmission(Train(), job)


def parse_options(text: str) -> dict[str, str]:
    """A value may have commas of its own, as in partition=a,b."""
    options: dict[str, str] = {}
    for word in filter(None, text.split(",")):
        name, equals, value = word.partition("=")
        if equals:
            options[name] = value
        elif options:
            options[list(options)[-1]] += f",{word}"
        else:
            raise UserError(f"--slurm takes name=value pairs, such as partition=gpu,time=600, and not '{word}'.")
    return options


def submit_missing(left: list[Job], out: Path, options: dict[str, str]) -> int:
    """Those that are not in the queue already. Returns their number."""
    entries = read_manifest(out)
    ids = {job.name: entries[job.name].get("slurm_job") for job in left}
    waiting = _queued() if any(ids.values()) else set()
    fresh = [job for job in left if ids[job.name] not in waiting]
    for job in fresh:
        if ids[job.name]:
            log.warning("%s did not finish: %s", job.name, job.last_message() or "it never started")
    if fresh:
        with editing_manifest(out) as latest:
            for job, number in zip(fresh, _submit(fresh, out.absolute(), options), strict=True):
                latest[job.name]["slurm_job"] = number
    return len(fresh)


def _submit(jobs: list[Job], folder: Path, options: dict[str, str]) -> list[str]:
    """`options` are sbatch's, without their dashes. Returns each job's id."""
    if not (shutil.which("sbatch") and shutil.which("srun")):
        cure = "Run this on the cluster's login node"
        raise UserError(f"--slurm needs sbatch and srun, which are not on the PATH. {cure}.")
    executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=MOST_REQUEUES)
    given: dict[str, Any] = {name.replace("-", "_"): value for name, value in options.items()}
    own = DEFAULTS | {name: given.pop(name) for name in [*given] if name in (*DEFAULTS, "array_parallelism")}
    if own["gpus_per_node"] == "0" or {"gres", "gpus"} & set(given):
        del own["gpus_per_node"]
    for name in {"time", "signal_delay_s", "array_parallelism"} & set(own):  # submitit calculates with these
        if not str(own[name]).isdigit():
            unit = " of minutes" if name == "time" else ""
            raise UserError(f"--slurm {name}={own[name]} must be a whole number{unit}.")
        own[name] = int(str(own[name]))
    try:
        executor.update_parameters(**own, additional_parameters=given)
        return [job.job_id for job in executor.map_array(Train(), jobs)]
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Slurm did not take the jobs: {first_line(error)}.") from None


def _queued() -> set[str]:
    """The ids of this user's tasks that are waiting or running."""
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"cannot ask squeue which runs are already submitted: {first_line(error)}.") from None
    return set(listing.stdout.split())
