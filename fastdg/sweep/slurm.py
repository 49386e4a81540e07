"""Submits a sweep's jobs as one Slurm array, through submitit. Each task trains several runs in one worker."""

import logging
import math
import re
import shutil
import subprocess
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from submitit.helpers import DelayedSubmission

from fastdg.common.errors import TrainingError, UserError, first_line
from fastdg.config.loading import load_quietly
from fastdg.sweep.jobs import Job
from fastdg.sweep.local import Pool
from fastdg.sweep.manifest import editing_manifest, read_manifest
from fastdg.sweep.prepared import Sweep
from fastdg.sweep.schedule import Schedule
from fastdg.sweep.workers import slots

log = logging.getLogger(__name__)

DEFAULTS = {"job_name": "fastdg", "time": 240, "gpus_per_node": 1, "cpus_per_task": 8, "signal_delay_s": 120}
WHOLE_NUMBERS = {"time", "signal_delay_s", "array_parallelism", "runs_per_task"}
MOST_REQUEUES = 20
USUAL_ARRAY_SIZE = 1001


class Train:
    """One task. Shortly before its time limit, submitit calls `checkpoint` and puts it back in the queue.

    submitit stores queued tasks by the names of this class and of `Job`, so neither can be renamed or moved.
    """

    _pool: Pool | None = None

    def __call__(self, *jobs: Job) -> None:
        self._pool = Pool(Schedule(jobs), slots(0, 1))
        self._pool.run()
        if failed := self._pool.schedule.failed:
            raise TrainingError("; ".join(f"{name}: {why}" for name, why in failed.items()))

    def checkpoint(self, *jobs: Job) -> DelayedSubmission:
        if self._pool:
            self._pool.stop()
        return DelayedSubmission(Train(), *jobs)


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


def submit_missing(sweep: Sweep, out: Path, options: dict[str, str]) -> int:
    """The runs that are not in the queue already. Returns their number."""
    if not (shutil.which("sbatch") and shutil.which("srun")):
        cure = "Run this on the cluster's login node"
        raise UserError(f"--slurm needs sbatch and srun, which are not on the PATH. {cure}.")
    given: dict[str, Any] = {name.replace("-", "_"): value for name, value in options.items()}
    for name in WHOLE_NUMBERS & given.keys():
        if not given[name].isdecimal():
            unit = " of minutes" if name == "time" else ""
            raise UserError(f"--slurm {name}={given[name]} must be a whole number{unit}.")
        given[name] = int(given[name])

    entries, left = read_manifest(out), sweep.left
    ids = {job.name: entries[job.name].get("slurm_job") for job in left}
    waiting = _queued() if any(ids.values()) else set()
    fresh = [job for job in left if ids[job.name] not in waiting]
    for job in fresh:
        if ids[job.name]:
            log.warning("%s did not finish: %s", job.name, job.last_message() or "it never started")
    if fresh:
        _fetch_weights(fresh)
        tasks = _tasks(sweep.schedule, fresh, given.pop("runs_per_task", 0), _most_tasks())
        with editing_manifest(out) as latest:
            for jobs, number in zip(tasks, _submit(tasks, out.absolute(), given), strict=True):
                for job in jobs:
                    latest[job.name]["slurm_job"] = number
    return len(fresh)


def _tasks(schedule: Schedule, fresh: list[Job], per_task: int, most: int) -> list[list[Job]]:
    """By default there are as many tasks as each has trainings. Those of one data set and method stay together."""
    names = {job.name for job in fresh}
    groups = sorted(_groups(schedule), key=lambda jobs: jobs[0].name)
    sized = [(jobs, len({job.training or job.name for job in jobs if job.name in names})) for jobs in groups]
    total = sum(size for _, size in sized)
    per_task = max(per_task or math.ceil(math.sqrt(total)), math.ceil(total / most))
    tasks, load = list[list[Job]](), per_task
    for jobs, size in (each for each in sized if each[1]):
        if load >= per_task:
            tasks, load = [*tasks, []], 0
        tasks[-1] += [job for job in jobs if job.name in names or len(jobs) > 1]
        load += size
    return tasks


def _groups(schedule: Schedule) -> list[list[Job]]:
    """The jobs that must be in one task: twins, and those that wait for one another."""
    jobs = list(schedule.jobs.values())
    waits = any(job.rungs or job.follows for job in jobs)
    number = {job.name: place for place, job in enumerate(jobs)}
    together = [*schedule.trainings.values(), *(schedule.contests.values() if waits else ())]
    pairs = [(number[own[0].name], number[job.name]) for own in together for job in own]
    pairs += [(number[job.follows], number[job.name]) for job in jobs if job.follows]
    links = coo_array(([1] * len(pairs), tuple(zip(*pairs, strict=True))), shape=(len(jobs), len(jobs)))
    groups = defaultdict(list)
    for job, label in zip(jobs, connected_components(links, directed=False)[1], strict=True):
        groups[label].append(job)
    return list(groups.values())


def _fetch_weights(jobs: list[Job]) -> None:
    """Into the user's cache, since a compute node may have no network."""
    from fastdg.recipe.weights import fetch_weights

    fetch_weights(load_quietly(job.arguments[0], job.arguments[1:]) for job in jobs)


def _most_tasks() -> int:
    with suppress(OSError, subprocess.CalledProcessError):
        listing = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=True)
        if limits := re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", listing.stdout):
            return max(1, min(map(int, limits)))
    log.info("scontrol does not give MaxArraySize, so the array stays within its default of %d", USUAL_ARRAY_SIZE)
    return USUAL_ARRAY_SIZE


def _submit(tasks: list[list[Job]], folder: Path, given: dict[str, Any]) -> list[str]:
    """`given` are sbatch's options, without their dashes. Returns each task's id."""
    executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=MOST_REQUEUES)
    own = DEFAULTS | {name: given.pop(name) for name in [*given] if name in (*DEFAULTS, "array_parallelism")}
    if own["gpus_per_node"] == "0" or {"gres", "gpus"} & set(given):
        del own["gpus_per_node"]
    try:
        executor.update_parameters(**own, additional_parameters=given)
        with executor.batch():
            submitted = [executor.submit(Train(), *jobs) for jobs in tasks]
        return [task.job_id for task in submitted]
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
