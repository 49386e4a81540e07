"""Where a run's progress, lines, model and checkpoints go. Only the first rank has a folder to write them to."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from fastdg.common.atomic import write_atomically
from fastdg.config import Config
from fastdg.config.checks import flatten
from fastdg.engine.metrics import Line
from fastdg.engine.record import Record, encode_lines
from fastdg.evaluation import Evaluation
from fastdg.run.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, Checkpoint
from fastdg.run.run_folder import RunFolder


class Progress(Protocol):
    def advance(self, step: int) -> None: ...

    def show(self, line: Line) -> None: ...


@dataclass
class Output:
    config: Config
    data: dict[str, Any]  # the checkpoint's fields for the run's images, their split and its plug-ins
    record: Record
    folder: RunFolder | None
    progress: Progress | None
    validate: Callable[[], Evaluation] | None  # of the weights that this run saves
    on_line: Sequence[Callable[[Line], None]]
    for_the_record: Callable[[], Line] = dict  # further fields of an evaluation's line, which training never reads
    _saved_at: float = field(default_factory=time.monotonic)

    def add_line(self, line: Line) -> None:
        self.record.lines.append(line)
        if self.folder:
            self.folder.add_metrics(encode_lines([line]))
        if self.progress:
            self.progress.show(line)
        for call in self.on_line:
            call(line)

    def keep_if_best(self, step: int, scores: Evaluation) -> None:
        if not self.record.selection.is_beaten_by(scores):
            return
        file = self.record.selection.take(step, scores)
        if self.folder:
            write_atomically(self.folder.model, file)

    def checkpoint_is_due(self, step: int) -> bool:
        if every := self.config.train.checkpoint_every:
            return step % every == 0
        return time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def save_checkpoint(self, training: Checkpoint) -> None:
        assert self.folder is not None
        run = {"config": flatten(asdict(self.config)), **self.data}
        self.folder.checkpoints.save(self.record.added_to(Checkpoint(training.values | run, training.tensors)))
        self._saved_at = time.monotonic()
