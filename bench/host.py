"""How long the host takes to queue a step. More GPUs divide the device's work, and leave this as it is."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count

import numpy as np

from bench.end_to_end import everything_on, headline
from bench.setting import Setting, open_data
from bench.table import Figure, Row
from fastdg.data.loading.batches import TrainingLoader, training_batches
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.resident import ResidentLoader
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer

STEPS = 20  # in a round


def measure(setting: Setting) -> Iterator[Row]:
    case, runtime = everything_on(setting), setting.runtime
    title = f"the host's time for a step of {setting.title(case)}, loader aside"
    if runtime.device.type != "cuda":
        yield Row(title, problem="not measured: a CPU has no queue")
        return
    config = setting.config(case)
    index, split = open_data(config)
    trainer, numbers = Trainer(config, split, runtime), count(1)
    start_up(trainer, range(1, config.train.steps + 1))
    graphs = trainer.graphs
    with closing(Loader("torch", index, config.data, setting.batch_size(case), runtime.device)) as loader:
        (batch,) = training_batches(config, index, split, loader, range(1, 2))

    def milliseconds(captured: bool) -> float:
        """From an idle device, so that a full queue never holds the host up. It spans an update of Σ."""
        trainer.graphs, spent = graphs if captured else {}, 0.0
        for _ in range(config.sfa.update_every):
            runtime.synchronize()
            start = time.perf_counter()
            trainer.train_step(replace(batch, step=next(numbers)))
            spent += time.perf_counter() - start
        return 1000 * spent / config.sfa.update_every

    _, *rounds = ([milliseconds(captured) for captured in (True, False)] for _ in range(1 + setting.sizes.rounds))
    captured, launched = zip(*rounds, strict=True)
    figures = [Figure("captured", captured, "ms")] if graphs else []
    yield Row(title, [*figures, Figure("kernel by kernel", launched, "ms")], "" if graphs else "failed: no capture")


def with_loader(setting: Setting) -> Iterator[Row]:
    """The CPU time of all the process's threads. On the null GPU, nvJPEG's own share of that is missing."""
    case, runtime = headline(setting), setting.runtime
    title = f"the host's CPU time for an image of {setting.title(case)}, with the torch loader"
    if runtime.device.type != "cuda":
        yield Row(title, problem="not measured: a CPU is its own host")
        return
    config = setting.config(case)
    index, split = open_data(config)
    trainer = Trainer(config, split, runtime)
    start_up(trainer, trainer.steps_left)

    def microseconds(loader: TrainingLoader) -> float:
        spent = time.process_time()
        for batch in training_batches(config, index, split, loader, range(2, 2 + STEPS)):
            trainer.train_step(batch)
        spent = time.process_time() - spent
        runtime.synchronize()
        return 1e6 * spent / STEPS / trainer.shard.total

    with closing(Loader("torch", index, config.data, setting.batch_size(case), runtime.device)) as loader:
        resident = ResidentLoader(loader, np.concatenate(list(split.train.values())))
        _, *rounds = ([microseconds(loader), microseconds(resident)] for _ in range(1 + setting.sizes.rounds))
    decoding, kept = zip(*rounds, strict=True)
    yield Row(title, [Figure("decoding at every step", decoding, "µs"), Figure("resident", kept, "µs")])
