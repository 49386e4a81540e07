"""A sweep in its folder: `prepare(plan_runs(recipe, grid, None), out)` gives each run its place and finds what is left.

Nothing here prints or exits.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from fastdg.common.errors import TrainingError, UserError, counted, listed
from fastdg.config.checks import build
from fastdg.config.loading import load_quietly
from fastdg.config.plugin_files import COPIES
from fastdg.config.sizing import AUTO
from fastdg.config.spelling import data_name
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.synthetic import data_root
from fastdg.run import Run
from fastdg.run.differences import ROW_KEYS, as_asked, changed_keys, edited_plugins, in_effect, setting_of, training_of
from fastdg.run.images import as_the_run_had_it
from fastdg.sweep.claims import mark
from fastdg.sweep.halving import rungs_of
from fastdg.sweep.jobs import Job, PlannedRun
from fastdg.sweep.local import Pool, larger_batches
from fastdg.sweep.manifest import editing_manifest, place, read_manifest
from fastdg.sweep.schedule import Schedule
from fastdg.sweep.workers import Slot, slots

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    schedule: Schedule
    on_cpu: bool

    @property
    def jobs(self) -> list[Job]:
        """Of those that depend on which setting wins, one stands for each that will be trained."""
        schedule, wanted = self.schedule, self.schedule.last_steps(larger_batches)
        return [job for job in schedule.jobs.values() if job.name in wanted or not schedule.is_open(job)]

    @property
    def left(self) -> list[Job]:
        return [job for job in self.jobs if self.schedule.is_open(job) and not self.schedule.halved(job)]

    def state_of(self, job: Job) -> str:
        if job.name in self.schedule.done:
            return "done"
        if job.name in self.schedule.diverged or self.schedule.halved(job):
            return "lost"
        if job.follows and not self.schedule.goal(job):
            return "later"
        return "begun" if job.reached() else "to do"

    def slots(self, per_gpu: int) -> list[Slot]:
        return slots(0 if self.on_cpu or not self.left else _gpus(), per_gpu)

    def train(self, per_gpu: int = 1) -> None:
        """Runs what is left. A job that fails does not stop the others."""
        Pool(self.schedule, self.slots(per_gpu)).run()
        if failed := self.schedule.failures():
            lines = "".join(f"\n  {name}: {why}" for name, why in failed.items())
            raise TrainingError(
                f"{len(failed)} of {len(self.jobs)} runs failed. The same command tries them again.{lines}"
            )


def prepare(
    runs: list[PlannedRun],
    out: Path,
    dry_run: bool = False,
    forget: bool = False,
    halving: bool = False,
    keep_checkpoints: bool = False,
) -> Sweep:
    """Enters the runs in sweep.json, unless it is a dry run. `forget` drops earlier entries that have no folder."""
    if halving:
        _check_halving(runs)
    entries = read_manifest(out)  # refuses another program's file before anything is written
    with nullcontext(entries) if dry_run else editing_manifest(out) as entries:
        for name in [name for name in entries if forget and not dry_run and not (out / name).exists()]:
            del entries[name]
        place(runs, entries, out)
        jobs = [_job(run, out.absolute(), halving, keep_checkpoints) for run in runs]
        done = set(_finished_on_this_data(runs, jobs))
    if halving:  # a contest at a time, so that few paused trials are on the disk at once
        first = {job.contests[:1]: number for number, job in reversed(list(enumerate(jobs)))}
        jobs.sort(key=lambda job: first[job.contests[:1]])
    schedule = Schedule(jobs, done)
    for job in schedule.hopeless():
        schedule.try_again(job)
    for job in () if dry_run else filter(schedule.is_open, jobs):
        mark(job, schedule.halved(job))
    sweep = Sweep(schedule, on_cpu=all(run.keys["train.device"] == "cpu" for run in runs))
    _say_what_is_left(sweep, halving)
    return sweep


def _job(run: PlannedRun, out: Path, halving: bool, keep_checkpoints: bool) -> Job:
    keys, used = run.keys, in_effect(run.keys)
    cell = [data_name(keys), *(keys[key] for key in ("data.target", "seed", *ROW_KEYS))]
    contests = (run.contest,) if run.contest else tuple(_digest([row, *cell]) for row in run.rows)
    # A time budget gives each run its own settings, and a callback or a profiler has to see its own run's steps.
    is_alone = (keys["train.minutes"] and AUTO in keys.values()) or keys["hooks.callbacks"] or keys["train.profile"]
    trial = max((draw.trial for draw in run.draws), default=0)
    return Job(
        *(run.folder, out / run.folder, [run.config, *run.arguments], run.steps),
        batch=batch if isinstance(batch := keys["data.batch_per_domain"], int) else 1,
        training="" if is_alone else _digest(training_of(keys)),
        saves_teacher=bool(keys["teacher.final"]),
        contests=() if run.follows else contests,
        precedence=(-trial, setting_of(used)),
        rungs=rungs_of(used) if halving else (),
        follows=run.follows.folder if run.follows else None,
        folds=tuple(fold.folder for fold in run.folds.values()),
        keeps_checkpoints=keep_checkpoints,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _check_halving(runs: list[PlannedRun]) -> None:
    if any(run.folds for run in runs):
        raise UserError("--halving judges by source validation, so it cannot go with --select leave_one_out.")
    for key in ("train.steps", "train.eval_every"):
        if any(run.keys[key] == AUTO for run in runs):
            raise UserError(f"--halving compares trials at the same steps, and {key} is auto here. Give it a number.")


def _say_what_is_left(sweep: Sweep, halving: bool) -> None:
    jobs, left, done = sweep.jobs, sweep.left, len(sweep.schedule.done)
    lost = len(jobs) - len(left) - done
    message = f"{counted(len(jobs), 'run')}, of which {done} {'is' if done == 1 else 'are'} done"
    message += f", and {lost} diverged or stopped early" if lost else ""
    if (trainings := len({job.training or job.name for job in left})) < len(left):
        message += f". The {len(left)} that are left share {counted(trainings, 'training')}"
    log.info("%s", message)
    ends = sweep.schedule.last_steps(larger_batches)
    if halving and left and not lost and all(ends[job.name] >= (job.steps or 0) for job in left):
        why = "several settings for one target and seed, and an evaluation after the method has begun to act"
        log.warning("--halving will stop no run. It needs %s", why)


def _finished_on_this_data(runs: list[PlannedRun], jobs: list[Job]) -> Iterator[str]:
    """The finished jobs' names. One with other keys is left to `fastdg train`, which says what differs."""
    indexes: dict[str, Index] = {}  # one at a time
    for run, job in sorted(zip(runs, jobs, strict=True), key=lambda pair: repr(build(pair[0].keys).data)):
        stored, result = Run(job.folder), job.result()
        if not (stored.exists and (seen := result or _seen_so_far(stored))):
            continue
        asked = as_asked(stored.for_auto)
        keys = run.keys | {key: stored.keys[key] for key in asked if run.keys[key] == asked[key]}
        data = build(keys).data
        if changed_keys(stored.keys, keys):
            continue
        if result and result.plugins and (edited := edited_plugins(result, load_quietly(run.config, run.arguments))):
            raise UserError(
                f"{listed(edited)} has changed since {job.folder} was trained, and two versions of a method are "
                f"not seeds of one. Choose another `out`, or put back the copy in {job.folder / COPIES}."
            )
        if repr(data) not in indexes:
            indexes = {repr(data): build_index(data_root(data.root), data)}
        if not as_the_run_had_it(indexes[repr(data)], data, job.folder, seen):
            raise UserError(
                f"the images in {data.root} have changed since {job.folder} was trained, and runs on other images "
                "cannot be compared with it. Choose another `out`, or put the images back."
            )
        if result:
            yield job.name


def _seen_so_far(run: Run) -> dict[str, object] | None:
    with suppress(UserError):
        return run.card.training if run.card.training.get("data_fingerprint") else None
    return None


def _gpus() -> int:
    import torch

    from fastdg.runtime.driver import has_gpu

    return torch.cuda.device_count() if has_gpu() else 0
