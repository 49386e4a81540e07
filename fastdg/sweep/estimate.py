"""How long a sweep will take on this machine, and how much disk it needs.

Runs that differ only in numbers, or in their target, are of one kind. Two of each kind are timed for a few steps: those
with the fewest and the most images in a step. The others lie on the line between them.
"""

import heapq
import logging
import math
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import psutil
import torch
from rich.filesize import decimal

from fastdg.common.errors import TrainingError, UserError, first_line, is_out_of_memory
from fastdg.common.kept import keeping
from fastdg.common.tracking import tracked
from fastdg.config import Config
from fastdg.config.checks import as_given
from fastdg.config.loading import load_quietly
from fastdg.config.plugins import imported_afresh
from fastdg.config.sizing import with_keys
from fastdg.recipe.auto.budget import Costs
from fastdg.recipe.sample import Data, Files, costs_of, data_of, files_of
from fastdg.run.checkpoints import SECONDS_BETWEEN_CHECKPOINTS
from fastdg.run.differences import training_of
from fastdg.runtime.allocator import keep_freed_memory
from fastdg.runtime.isolation import own_torch_state
from fastdg.sweep.halving import Merit
from fastdg.sweep.jobs import Job
from fastdg.sweep.prepared import Sweep
from fastdg.sweep.workers import GPU, THREADS, Slot

log = logging.getLogger(__name__)

SIZES = ("data.image_size", "model.backbones", "train.micro_batch", "lora.rank")  # the numbers that make another kind
MOST_PIXELS = 16 * 224 * 224  # in a step that a CPU times. Beyond that, its time grows in proportion
SMALL_FILES, LINE = 20_000, 300  # bytes: a run's config, result and log, and each line of its metrics


@dataclass(frozen=True)
class Sized:
    config: Config
    data: Data
    steps: int

    @property
    def images(self) -> int:
        return self.config.data.batch_per_domain * self.config.data.domains_in_step(self.data.sources)

    def within(self, pixels: float) -> "Sized":
        data = self.config.data
        most = pixels / data.pixels_per_image / data.domains_in_step(self.data.sources)
        batch = int(min(data.batch_per_domain, max(2, most)))
        is_given = batch < data.batch_per_domain and "data.batch_per_domain" not in self.config.unsized
        return Sized(with_keys(self.config, {"data.batch_per_domain": batch}), self.data, 0) if is_given else self


class Kind(NamedTuple):
    files: Files
    timed: list[tuple[Sized, Costs]]  # as a worker's first run of this kind, and as a further one

    def start(self, is_first: bool) -> float:
        """Up to the first step. The costs count calibration with it."""
        starts = [max(0, costs.once - costs.evaluation) + costs.compiling for _, costs in self.timed]
        return max(starts) if is_first else min(starts)

    def step(self, run: Sized) -> float:
        images, seconds = zip(*((each.images, costs.step) for each, costs in self.timed), strict=True)
        return float(np.interp(run.images, images, seconds)) * max(1, run.images / images[-1])

    def seconds(self, run: Sized, steps: float, starts: int, finishes: bool, trains: bool) -> float:
        """A run that a twin's training serves neither `trains` nor, with no `steps`, evaluates."""
        if run.config.train.minutes and run.config.unsized:
            return 60 * run.config.train.minutes
        evaluation = run.data.validation * fmean(c.evaluation / each.data.validation for each, c in self.timed)
        evaluations, saving = math.ceil(steps / run.data.eval_every), self.files.seconds_per_byte
        seconds = trains * steps * self.step(run) + evaluations * (evaluation + saving * self.files.model / 2)
        seconds += saving * self.files.checkpoint * (starts + seconds // SECONDS_BETWEEN_CHECKPOINTS)
        seconds += starts * (self.start(is_first=False) + run.data.seconds)
        return seconds + finishes * (evaluation + run.data.target * self.image)

    def checkpoints(self, run: Sized, steps: float, pauses: int) -> int:
        """How many it has at its last step. Only the newest two are kept."""
        every = run.config.train.checkpoint_every
        is_long = steps > every if every else not self.timed or steps * self.step(run) > SECONDS_BETWEEN_CHECKPOINTS
        return 2 if pauses or is_long else 1

    @property
    def image(self) -> float:
        """From its file through the network."""
        return fmean(costs.probed_image for _, costs in self.timed)


def say_estimate(sweep: Sweep, slots: list[Slot] | None) -> None:
    """Without `slots`, the runs will train on other machines."""
    starting = time.time() - psutil.Process().create_time()  # the sweep will plan and import the same
    try:
        runs, kinds = _sampled(sweep, slots)
    except (UserError, TrainingError, RuntimeError, MemoryError) as error:
        if not (isinstance(error, UserError | TrainingError) or is_out_of_memory(error)):
            raise
        log.warning("there is no estimate, because a trial of one run failed: %s", first_line(error))
        return
    guesses: list[Merit] = [lambda job, _: -job.batch, lambda job, _: job.batch]
    stays, peak = _bytes(sweep, runs, kinds, guesses[1], len(slots or [{}]))
    disk = f"It needs about {decimal(round(peak))} of disk at the most, and leaves {decimal(round(stays))}"
    if not slots:
        log.info("%s. For the time that it takes, run this on a compute node without --slurm", disk)
        return
    least, most = (_in_words(starting + _seconds(sweep, runs, kinds, guess, slots)) for guess in guesses)
    how_long = f"about {most} here" if least == most else f"{least} to {most} here, depending on which trials go on"
    log.info("what is left will take %s. %s", how_long, disk)
    if any(run.config.train.retrain or run.config.addons_with("ended") for run in runs.values()):
        log.info("it may be sooner, since some of these methods choose when to stop")


def _sampled(sweep: Sweep, slots: list[Slot] | None) -> tuple[dict[str, Sized], dict[str, Kind]]:
    """Both by the names of the jobs that may yet train."""
    runs, by_kind, known, kinds = {}, defaultdict(list), dict[str, Data](), dict[str, Kind]()
    on_gpu = bool(slots and GPU in slots[0])
    with keeping(), own_torch_state(on_gpu), ExitStack() as stack:
        if slots and THREADS in slots[0]:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(int(slots[0][THREADS]))
        if not on_gpu:
            keep_freed_memory()
        for job in filter(sweep.schedule.is_open, sweep.schedule.jobs.values()):
            config = load_quietly(job.arguments[0], job.arguments[1:])
            kind = _kind_of(config)
            if (data := repr([kind, config.data.target, config.data.sources, config.train.eval_every])) not in known:
                known[data] = data_of(config)
            runs[job.name] = Sized(config, known[data], known[data].steps if job.steps is None else job.steps)
            by_kind[kind].append(job.name)
        with tracked("timing", len(by_kind), "kinds of run") as advance:
            for names in by_kind.values():
                ends = [pick(map(runs.__getitem__, names), key=lambda run: run.images) for pick in (min, max)]
                ends = ends if on_gpu else [run.within(MOST_PIXELS) for run in ends]
                with imported_afresh(ends[0].config):
                    timed = [(run, costs_of(run.config)) for run in ends if slots]
                    kinds |= dict.fromkeys(names, Kind(files_of(ends[0].config), timed))
                advance(1)
    return runs, kinds


def _kind_of(config: Config) -> str:
    keys = training_of(as_given(config)) | {"data.target": None, "data.sources": None, "teacher": config.teacher.final}
    numbers = [key for key, value in keys.items() if type(value) in (int, float) or key.endswith(".options")]
    return repr({key: value for key, value in keys.items() if key in SIZES or key not in numbers})


def _seconds(sweep: Sweep, runs: dict[str, Sized], kinds: dict[str, Kind], guess: Merit, slots: list[Slot]) -> float:
    """Workers that share a GPU are counted as one."""
    schedule, ends = sweep.schedule, sweep.schedule.last_steps(guess)
    workers: list[tuple[float, int, list[Kind]]]  # when each is free, and the kinds that it has met
    workers = [(0, n, []) for n in range(len({slot.get(GPU, str(n)) for n, slot in enumerate(slots)}))]
    for twins in ([job for job in each if job.name in ends] for each in schedule.trainings.values()):
        free, number, met = heapq.heappop(workers)
        for job in twins:
            run, kind, reached = runs[job.name], kinds[job.name], schedule.reached[job.name]
            last = min(max(ends[each.name] for each in twins), run.steps)
            trains, has_own_weights = job is twins[0], job.saves_teacher != twins[0].saves_teacher
            pauses = sum(reached < step < last for step in job.rungs)
            if not (schedule.halved(job) or reached >= last < run.steps):
                steps = max(0, last - reached) * (trains or has_own_weights)
                free += kind.seconds(run, steps, 1 + trains * pauses, last == run.steps, trains)
            if trains and not any(kind is each for each in met):
                met.append(kind)  # runs share their probe's features
                free += kind.start(is_first=True) - kind.start(is_first=False) + run.data.probed * kind.image
        heapq.heappush(workers, (free, number, met))
    return max(workers)[0]


def _bytes(
    sweep: Sweep, runs: dict[str, Sized], kinds: dict[str, Kind], guess: Merit, workers: int
) -> tuple[float, float]:
    """What stays, and the most at any time. As a run saves, it has one checkpoint more."""
    ends, stays, passing = sweep.schedule.last_steps(guess), 0.0, defaultdict[object, list[int]](list)
    for job in sweep.left:
        run, files = runs[job.name], kinds[job.name].files
        last, folders = min(ends[job.name], run.steps), 1 + run.config.train.retrain
        lines = last / run.config.train.log_every + last / run.data.eval_every
        checkpoints = files.checkpoint * kinds[job.name].checkpoints(run, last, sum(0 < at < last for at in job.rungs))
        kept = checkpoints if job.keeps_checkpoints else files.scorers * (last == run.steps)
        stays += folders * (files.model + SMALL_FILES + LINE * lines) + kept * (folders if job.keeps_checkpoints else 1)
        passing[_held_with(job)].append(0 if job.keeps_checkpoints else folders * checkpoints)
    saving = max(kinds[job.name].files.checkpoint for job in sweep.left)
    return stays, stays + sum(heapq.nlargest(workers, map(sum, passing.values()))) + workers * saving


def _held_with(job: Job) -> object:
    """Halving keeps the checkpoints of a whole contest until that is over."""
    return job.contests[:1] if any(job.rungs) and job.contests else job.training or job.name


def _in_words(seconds: float) -> str:
    unit, size = next(each for each in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if seconds >= 2 * each[1] - 2)
    amount = seconds / size
    return f"{amount:,.{int(amount < 10 and size > 1)}f} {unit}"
