"""Where a run's progress, lines, model and checkpoints go. Only the first rank has a folder to write them to."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from fastdg.common.atomic import write_atomically
from fastdg.config import Config
from fastdg.config.checks import flatten
from fastdg.engine.metrics import Line
from fastdg.run.checkpoints import Checkpoint
from fastdg.run.run_folder import RunFolder

SECONDS_BETWEEN_CHECKPOINTS = 120  # unless train.checkpoint_every is set


class Progress(Protocol):
    def advance(self, step: int) -> None: ...

    def show(self, line: Line) -> None: ...


@dataclass
class Output:
    config: Config
    data: dict[str, Any]  # the checkpoint's fields for the run's images, their split and its plug-ins
    folder: RunFolder | None
    progress: Progress
    on_line: Sequence[Callable[[Line], None]]
    for_the_record: Callable[[], Line] = dict  # further fields of an evaluation's line, which training never reads
    _saved_at: float = field(default_factory=time.monotonic)

    def add_line(self, line: Line) -> None:
        if self.folder:
            self.folder.add_metrics(encode_lines([line]))
        self.progress.show(line)
        for call in self.on_line:
            call(line)

    def save_model(self, file: bytes) -> None:
        if self.folder:
            write_atomically(self.folder.model, file)

    def checkpoint_is_due(self, step: int) -> bool:
        if every := self.config.train.checkpoint_every:
            return step % every == 0
        return time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        assert self.folder is not None
        run = {"config": flatten(asdict(self.config)), **self.data}
        self.folder.checkpoints.save(Checkpoint(checkpoint.values | run, checkpoint.tensors))
        self._saved_at = time.monotonic()


def encode_lines(lines: Sequence[Line]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()
