"""`train.profile=true`: a few steps of a run as a trace, with its stages named."""

import logging
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.profiler import profile, record_function

from fastdg.common.atomic import write_atomically
from fastdg.common.tracking import tracked_by
from fastdg.data.loading.batches import Batch
from fastdg.engine.trainer import Trainer
from fastdg.run.run_folder import RunFolder

log = logging.getLogger(__name__)

SETTLING, TRACED = 10, 5  # steps


def traced(batches: Iterator[Batch], trainer: Trainer, folder: RunFolder) -> Generator[Batch, None, None]:
    """The same batches. The profiler runs while the trainer works on a few of them."""
    config, steps = trainer.config, trainer.steps_left
    if config.train.profile and steps and trainer.runtime.ranks.first:
        settled = max(trainer.step, config.sfa.warmup if config.sfa.enabled else 0) + SETTLING
        last = min(steps[-1], settled + TRACED)
        first = max(min(steps.start + 1, last), last - TRACED + 1)  # a job's first step compiles
        yield from islice(batches, first - steps.start)
        with profile() as profiler, tracked_by(lambda work: record_function(work.name)):
            yield from islice(batches, last - first + 1)
        with trainer.metrics.throughput.paused(), TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(f"{scratch}/trace.json")
            write_atomically(folder.trace, Path(scratch, "trace.json").read_bytes())
        log.info("wrote a trace of steps %d to %d to %s", first, last, folder.trace)
    yield from batches
