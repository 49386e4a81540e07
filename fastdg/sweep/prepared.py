"""A sweep in its folder: `prepare(plan_runs(recipe, grid, None), out)` gives each run its place and finds what is left.

Nothing here prints or exits.
"""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from fastdg.common.errors import TrainingError, UserError, counted, listed
from fastdg.config.checks import build
from fastdg.config.loading import load_quietly
from fastdg.config.plugin_files import COPIES
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.synthetic import data_root
from fastdg.run import Run
from fastdg.run.differences import as_asked, changed_keys, edited_plugins
from fastdg.run.images import as_the_run_had_it
from fastdg.sweep.jobs import Job, PlannedRun, step_reached
from fastdg.sweep.local import run_here, slots
from fastdg.sweep.manifest import editing_manifest, place, read_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    jobs: list[Job]
    done: set[str]  # by name
    on_cpu: bool

    @property
    def left(self) -> list[Job]:
        return [job for job in self.jobs if job.name not in self.done]

    def state_of(self, job: Job) -> str:
        if job.name in self.done:
            return "done"
        return "begun" if step_reached(job.folder) else "to do"

    def train(self, per_gpu: int = 1) -> None:
        """Runs what is left, each job in a process of its own. A job that fails does not stop the others."""
        if failed := run_here(self.left, slots(0 if self.on_cpu or not self.left else _gpus(), per_gpu)):
            lines = "".join(f"\n  {name}: {why}" for name, why in failed.items())
            raise TrainingError(
                f"{len(failed)} of {len(self.jobs)} runs failed. The same command tries them again.{lines}"
            )


def prepare(runs: list[PlannedRun], out: Path, dry_run: bool = False, forget: bool = False) -> Sweep:
    """Enters the runs in sweep.json, unless it is a dry run. `forget` drops earlier entries that have no folder."""
    entries = read_manifest(out)  # refuses another program's file before anything is written
    with nullcontext(entries) if dry_run else editing_manifest(out) as entries:
        for name in [name for name in entries if forget and not dry_run and not (out / name).exists()]:
            del entries[name]
        place(runs, entries, out)
    jobs = [Job(run.folder, out.absolute() / run.folder, [run.config, *run.arguments], run.steps) for run in runs]
    done = set(_finished_on_this_data(runs, jobs))
    log.info("%s, of which %d %s done", counted(len(jobs), "run"), len(done), "is" if len(done) == 1 else "are")
    on_cpu = all(run.keys["train.device"] == "cpu" for run in runs)
    return Sweep(jobs, done, on_cpu)


def _finished_on_this_data(runs: list[PlannedRun], jobs: list[Job]) -> Iterator[str]:
    """The finished jobs' names. One with other keys or images is left to `fastdg train`, which says what differs."""
    indexes: dict[str, Index] = {}  # one at a time
    for run, job in sorted(zip(runs, jobs, strict=True), key=lambda pair: repr(build(pair[0].keys).data)):
        stored = Run(job.folder)
        if not ((result := job.result()) and stored.exists):
            continue
        asked = as_asked(stored.for_auto)
        keys = run.keys | {key: stored.keys[key] for key in asked if run.keys[key] == asked[key]}
        if changed_keys(stored.keys, keys):
            continue
        if result.plugins and (edited := edited_plugins(result, load_quietly(run.config, run.arguments))):
            raise UserError(
                f"{listed(edited)} has changed since {job.folder} was trained, and two versions of a method are "
                f"not seeds of one. Choose another `out`, or put back the copy in {job.folder / COPIES}."
            )
        data = build(keys).data
        if repr(data) not in indexes:
            indexes = {repr(data): build_index(data_root(data.root), data)}
        if as_the_run_had_it(indexes[repr(data)], data, job.folder, result):
            yield job.name


def _gpus() -> int:
    import torch

    from fastdg.runtime.driver import has_gpu

    return torch.cuda.device_count() if has_gpu() else 0
