"""A folder for a model that was made from trained ones, without training. The originals stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from fastdg.common.errors import UserError
from fastdg.common.outputs import OutputFile
from fastdg.evaluation.calibration import Calibration
from fastdg.run.card import ModelCard, is_fastdg_model, model_path
from fastdg.run.formats import ADAPTATION
from fastdg.run.model_file import SavedClassifier, serialize_model
from fastdg.run.run_folder import RunFolder


class Files(NamedTuple):
    model: OutputFile
    skipped: OutputFile
    record: OutputFile  # of adapting


@dataclass(frozen=True)
class DerivedFolder:
    path: Path
    command: str
    runs: list[Path]  # that the model is made from
    force: bool

    def files(self) -> Files:
        """Refuses a folder that holds something else."""
        own = RunFolder(self.path)
        if own.model.resolve() in (model_path(run).resolve() for run in self.runs):
            raise UserError(f"{self.path} holds the original model, which would be overwritten. Choose another --out.")
        if own.config.exists() or own.result.exists() or own.checkpoints.paths():
            raise UserError(f"{self.path} holds a training run, which would be overwritten. Choose another --out.")
        is_rerun = is_fastdg_model(own.model) and ModelCard.read(own.model).derived_by == self.command
        others = [path.name for path in self.path.glob("[!.]*") if path != own.skipped]
        if others and not (is_rerun or self.force):
            raise UserError(
                f"{self.path} holds {min(others)} and no model of `fastdg {self.command}`, so something would be "
                "overwritten or mixed up. Choose another --out, or add --force."
            )
        return Files(
            OutputFile(own.model, "safetensors", self.force),
            OutputFile(own.skipped, "jsonl", self.force),
            OutputFile(self.path / ADAPTATION, "json", self.force),
        )


@contextmanager
def derived_folder(path: Path, command: str, runs: list[Path], force: bool) -> Iterator[DerivedFolder]:
    """Keeps other jobs out, with the lock that training takes. The system lets go of it when a process dies."""
    folder, lock = DerivedFolder(path, command, runs, force), FileLock(path / ".lock", timeout=0)
    try:
        files, is_new = folder.files(), not path.exists()
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is writing to {path}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UserError(f"cannot use --out {path}: {error.strerror}.") from None
    try:
        for leftover in [each for file in files for each in path.glob(f".{file.path.name}.*.partial")]:
            leftover.unlink()
        yield folder
    finally:
        with suppress(OSError):
            if is_new and not RunFolder(path).model.exists():
                Path(lock.lock_file).unlink()
                path.rmdir()
        lock.release()


def save_derived(
    model: SavedClassifier, out: DerivedFolder, origin: dict[str, Any], calibration: Calibration | None = None
) -> None:
    """After a kill at any point, the folder holds only files that the same command may replace."""
    files = out.files()
    step = 0 if "averaged_from" in origin else model.card.step
    origin = origin | {"keys": origin["keys"] | {"data.pixel_range": model.pixel_range}, "dimmest": model.dimmest}
    content = serialize_model(model, step, model.pixels, origin | {"derived_by": out.command}, calibration)
    if (skipped := RunFolder(model.card.path.parent).skipped).exists():  # it is needed to find the split again
        files.skipped.write(skipped.read_bytes())
    else:
        files.skipped.remove()
    files.record.remove()  # it is of the earlier model
    files.model.write(content)
