"""What one run keeps of a training: its lines of metrics and its selected model. A training may serve several runs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fastdg.engine.metrics import Line
from fastdg.engine.selection import Selection
from fastdg.run.checkpoints import Checkpoint, tensors_under


@dataclass
class Record:
    selection: Selection
    lines: list[Line] = field(default_factory=list)

    def added_to(self, training: Checkpoint) -> Checkpoint:
        model = b"" if self.selection.weights else self.selection.file
        files = {"files/metrics": encode_lines(self.lines), "files/model": model}
        tensors = {name: torch.frombuffer(bytearray(file), dtype=torch.uint8) for name, file in files.items() if file}
        tensors |= {f"selected/{name}": value for name, value in self.selection.weights.items()}
        return Checkpoint(training.values | {"selected": self.selection.state_dict()}, training.tensors | tensors)

    def resume(self, checkpoint: Checkpoint) -> None:
        files = {name: file.numpy().tobytes() for name, file in tensors_under("files/", checkpoint.tensors).items()}
        selected = tensors_under("selected/", checkpoint.tensors)
        self.selection.load_state_dict(checkpoint.values["selected"], files.get("model", b""), selected)
        self.lines = [json.loads(line) for line in files.get("metrics", b"").splitlines()]


def encode_lines(lines: Sequence[Line]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()
