"""A run's checkpoints: safetensors files with checksums. The newest two are kept. docs/formats.md has the format."""

import json
import logging
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError, check_format, first_line

log = logging.getLogger(__name__)

FORMAT = 1
SECONDS_BETWEEN_CHECKPOINTS = 120  # unless train.checkpoint_every is set
NAME = re.compile(r"step-(\d+)\.safetensors")
LONGEST_HEADER = 10**8  # safetensors' own limit, in bytes


@dataclass(frozen=True)
class Checkpoint:
    values: dict[str, Any]  # as JSON holds them; `step` is one
    tensors: dict[str, Tensor]


def tensors_under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names begin with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


class DamagedCheckpoint(Exception):
    """The message says what is wrong with the file."""


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._good: list[Path] = []  # those that this process has read or written, the newest last

    def paths(self) -> list[Path]:
        """The newest first."""
        with _reading(self.folder):
            names = [path.name for path in self.folder.iterdir()] if self.folder.exists() else []
        steps = {name: int(match[1]) for name in names if (match := NAME.fullmatch(name))}
        return [self.folder / name for name in sorted(steps, key=steps.__getitem__, reverse=True)]

    def newest_values(self) -> dict[str, Any] | None:
        """Reads no tensors."""
        for path in self.paths():
            with suppress(DamagedCheckpoint):
                return _read_values(path)
        return None

    def newest(self) -> Checkpoint | None:
        for path in self.paths():
            try:
                checkpoint = _read(path)
            except DamagedCheckpoint as problem:
                log.warning("the checkpoint %s is damaged (%s), so the run goes back to before it", path, problem)
            else:
                self._good = [path]
                return checkpoint
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        # Copies: safetensors refuses tensors that share memory, as tied weights do.
        plain = {"device": "cpu", "memory_format": torch.contiguous_format, "copy": True}
        tensors = {name: tensor.to(**plain) for name, tensor in checkpoint.tensors.items()}  # type: ignore[call-overload]
        text = json.dumps({"format": FORMAT, "tensors_crc32": _checksum(tensors), **checkpoint.values})
        path = self.folder / f"step-{checkpoint.values['step']}.safetensors"
        write_atomically(path, save(tensors, {"checkpoint": text, "crc32": str(zlib.crc32(text.encode()))}))
        self._good = [*(other for other in self._good if other != path), path][-2:]
        for other in set(self.paths()) - set(self._good):
            other.unlink(missing_ok=True)


def _read(path: Path) -> Checkpoint:
    values = _read_values(path)
    try:
        with _reading(path):
            tensors = load(path.read_bytes())
    except SafetensorError as error:
        raise DamagedCheckpoint(first_line(error)) from None
    if _checksum(tensors) != values["tensors_crc32"]:
        raise DamagedCheckpoint("its tensors do not match their checksum")
    return Checkpoint(values, tensors)


def _read_values(path: Path) -> dict[str, Any]:
    try:
        with _reading(path), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            metadata = json.loads(file.read(min(length, LONGEST_HEADER)))["__metadata__"]
        text = metadata["checkpoint"]
        intact = str(zlib.crc32(text.encode())) == metadata["crc32"]
    except UserError:
        raise
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise DamagedCheckpoint("its header is cut short or altered")
    values: dict[str, Any] = json.loads(text)
    check_format(path, values["format"], FORMAT)
    return values


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Stops at a file that cannot be opened. It may well be whole, so going back to an older one would lose work."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpoint("it is gone") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        array = tensors[name].numpy()
        checksum = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return checksum
