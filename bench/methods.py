"""What each method's step costs, against ERM's on the same decoded images."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count

from bench.machine import seconds
from bench.setting import Case, Setting, open_data
from bench.table import Figure, Row
from fastdg.config.presets import PRESETS
from fastdg.data.loading.batches import training_batches
from fastdg.data.loading.loader import Loader
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer

UNTIMED = 3  # turns, for compiling and for the allocator to settle
FIRST_STEP = 1001  # past every method's warm-up


def measure(setting: Setting) -> Iterator[Row]:
    runtime, sizes = setting.runtime, setting.sizes
    erm = Case("pacs", sizes.network, "erm")
    config = setting.config(erm)
    index, split = open_data(config)
    with closing(Loader("torch", index, config.data, setting.batch_size(erm), runtime.device)) as loader:
        (batch,) = training_batches(config, index, split, loader, range(1, 2))

    steps = sizes.turn + sizes.turn % 2  # even, since CDANN's two networks step in turn

    def timer(method: str) -> Callable[[], float]:
        trainer, numbers = Trainer(setting.config(replace(erm, method=method)), split, runtime), count(FIRST_STEP)
        start_up(trainer, range(1, trainer.config.train.steps + 1))

        def turn() -> float:
            return seconds(lambda: trainer.train_step(replace(batch, step=next(numbers))), runtime, steps)

        for _ in range(UNTIMED):
            turn()
        return turn

    baseline = timer("erm")
    for method in PRESETS:  # ERM against itself shows the noise
        turn = timer(method)
        yield Row(f"`{method}`", [Figure("of ERM's step", [turn() / baseline() for _ in range(sizes.rounds)], "×")])
