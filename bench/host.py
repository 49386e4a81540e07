"""How long the host takes to queue a step. More GPUs divide the device's work, and leave this as it is."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count

from bench.end_to_end import everything_on
from bench.setting import Setting, open_data
from bench.table import Figure, Row
from fastdg.data.loading.batches import training_batches
from fastdg.data.loading.loader import Loader
from fastdg.training.start_up import start_up
from fastdg.training.trainer import Trainer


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
