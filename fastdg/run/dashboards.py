"""The two callbacks that come with fastdg. They pass the lines of metrics.jsonl to TensorBoard and Weights & Biases."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from fastdg.common.atomic import write_atomically, writing


@dataclass(frozen=True)
class RunInfo:
    """What a callback that is a class is built from.

    Attributes:
        folder: The run's folder.
        keys: Every key of the run's config, by its dotted name.
        earlier_lines: The lines of metrics that a resumed run already has.
    """

    folder: Path
    keys: dict[str, Any]
    earlier_lines: list[dict[str, Any]]


class TensorBoard:
    def __init__(self, run: RunInfo) -> None:
        """Starts again from the earlier lines, so that a resume neither loses nor doubles a point."""
        from torch.utils.tensorboard import SummaryWriter

        folder = run.folder / "tensorboard"
        with writing(folder):
            for file in folder.glob("events.out.tfevents.*"):
                file.unlink()
            self._writer = SummaryWriter(str(folder), flush_secs=10)
        for line in run.earlier_lines:
            self(line)

    def __call__(self, line: dict[str, Any]) -> None:
        for name, value in _scalars(line).items():
            if name != "step":
                self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, run: RunInfo) -> None:
        """The folder keeps W&B's name for the run, so that a resume adds to the same one."""
        import wandb

        id_file = run.folder / "wandb" / "id"
        is_new = not (run.earlier_lines and id_file.exists())
        run_id = secrets.token_hex(8) if is_new else id_file.read_text()
        project = os.environ.get("WANDB_PROJECT", "fastdg")
        name = os.environ.get("WANDB_NAME", str(run.folder))
        self._run = cast(Any, wandb.init(project=project, name=name, id=run_id, dir=run.folder, resume="allow"))
        self._run.config.update(run.keys, allow_val_change=True)  # a resume may have more steps
        self._run.define_metric("*", step_metric="step")
        if is_new:
            write_atomically(id_file, run_id.encode())
            for line in run.earlier_lines:
                self(line)

    def __call__(self, line: dict[str, Any]) -> None:
        self._run.log(_scalars(line))

    def finish(self, result: dict[str, Any]) -> None:
        selected = {"step": result["selected_step"], "val_accuracy": result["val_accuracy"]}
        self._run.summary.update(_scalars({"selected": selected, "target_accuracy": result["target_accuracy"]}))

    def close(self) -> None:
        self._run.finish()


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for name, value in line.items():
        if isinstance(value, dict):
            scalars |= {f"{name}/{part}": each for part, each in value.items()}
        else:
            scalars[name] = value
    return scalars
