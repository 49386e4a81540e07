"""A run's loaders, and its account of the files that they leave out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from fastdg.common.atomic import write_atomically
from fastdg.data.loading.bad_files import BadFiles
from fastdg.data.loading.batches import Batch, TrainingLoader, training_batches
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.resident import RESIDENT, SOURCES, ResidentLoader, choose_resident
from fastdg.data.split import all_rows
from fastdg.engine.record import encode_lines
from fastdg.engine.trainer import Trainer
from fastdg.recipe.inputs import Inputs
from fastdg.run import Run
from fastdg.run.run_folder import RunFolder
from fastdg.runtime.ranks import Ranks


class Loaders:
    """Training's loader is a few batches ahead when an evaluation begins, so evaluation has its own."""

    def __init__(
        self, inputs: Inputs, trainer: Trainer, backend: str, for_step: int, check: Callable[[], None], stack: ExitStack
    ) -> None:
        """`for_step` is the bytes to leave free for a step, `check` looks for a signal, and `stack` closes them."""
        config, index, runtime = inputs.config.data, inputs.index, trainer.runtime
        self._inputs, self._ranks, self._sources = inputs, runtime.ranks, all_rows(inputs.split.train)
        self.for_step, self.check_signals, self._views = for_step, check, trainer.views
        bad = BadFiles(index, config)
        self.skipped = SkippedFiles(bad, runtime.ranks, inputs.folder if runtime.ranks.first else None)
        stack.callback(self.skipped.write)  # when there are too many, the list is what the user needs

        def open_loader(name: str, size: int) -> Loader:
            return stack.enter_context(closing(Loader(name, index, config, size, runtime.device, bad)))

        self.evaluation = open_loader(backend, trainer.inference_batch)
        self._training: TrainingLoader
        if not trainer.steps_left:
            self._training = self.evaluation
        elif inputs.bank:
            inputs.bank.fill(inputs.config, inputs.split)
            loader = Loader(self.evaluation.name, inputs.bank.index, config, len(trainer.shard), runtime.device)
            self._training = stack.enter_context(closing(loader))
        elif choose_resident(config, index, self._sources, runtime, for_step):
            self._training = ResidentLoader(self.evaluation, self._sources, check)
        else:
            self._training = open_loader(self.evaluation.name, len(trainer.shard))
        self.is_resident = runtime.ways.taken.get(SOURCES) == RESIDENT

    @property
    def backend(self) -> str:
        """DALI may give way at any time."""
        return self._training.name if isinstance(self._training, Loader) else self.evaluation.name

    def decoded_on(self) -> dict[str, int]:
        """How many of the run's files the GPU decodes, and how many the CPU."""
        split = self._inputs.split
        every = [self._sources, *split.validation.values(), *split.target.values(), *split.wilds.values()]
        others = np.setdiff1d(np.concatenate(every), self._sources)
        on_gpu = int(self.evaluation.on_gpu(others).sum())
        if isinstance(self._training, Loader) and not self.is_resident:
            on_gpu += int(self._training.on_gpu(self._sources).sum())
        return {"gpu": on_gpu, "cpu": len(others) + len(self._sources) - on_gpu}

    def batches(self, steps: range) -> Iterator[Batch]:
        """Between two steps is where a signal can stop the run."""
        inputs = self._inputs
        if inputs.bank and steps:
            batches = inputs.bank.batches(inputs.config, self._training, self._views, steps)
        else:
            batches = training_batches(inputs.config, inputs.index, inputs.split, self._training, steps, self._ranks)
        for batch in batches:
            yield batch
            self.check_signals()


class SkippedFiles:
    def __init__(self, bad: BadFiles, ranks: Ranks, folder: RunFolder | None) -> None:
        self.bad, self.ranks, self.folder = bad, ranks, folder
        self.lines = Run(folder.path).skipped if folder else {}
        self._shared = 0
        self._add([{"path": file.path, "reason": file.reason} for file in bad.index.skipped])

    def collect(self) -> None:
        """Every rank must call it: each has met its own."""
        for reasons in self.ranks.from_each(dict(list(self.bad.reasons.items())[self._shared :])):
            self.bad.merge(reasons)
        self._shared = len(self.bad.reasons)
        self.write()

    def write(self) -> None:
        index = self.bad.index
        found = self.bad.reasons.items()
        self._add([{"path": index.files[row], "reason": why, "place": index.place_of(row)} for row, why in found])

    def _add(self, lines: list[dict[str, Any]]) -> None:
        new = {line["path"]: line for line in lines if line.keys() - self.lines.get(line["path"], {}).keys()}
        self.lines |= new
        if new and self.folder:
            write_atomically(self.folder.skipped, encode_lines(list(self.lines.values())))
