"""A stage gives each sample one operation. There are two ways to run one, with the same result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg.augment.operations import FUNCTIONS, OPERATIONS, Function, encode
from fastdg.common.errors import suggest
from fastdg.runtime.transfer import upload


@dataclass(frozen=True)
class Stage:
    """Drawn on the host, so running it never has to read the device."""

    candidates: tuple[str, ...]  # what might have been drawn: the same at every step
    ops: list[str]  # [B]
    magnitudes: NDArray[np.float64]  # [B]
    own: Mapping[str, Function] = field(default_factory=dict)  # a user's operations

    def __getitem__(self, samples: slice) -> "Stage":
        return Stage(self.candidates, self.ops[samples], self.magnitudes[samples], self.own)

    def functions(self) -> tuple[tuple[Function, ...], NDArray[np.int64]]:
        """The candidates' distinct functions, and each sample's position among them."""
        known = {**FUNCTIONS, **self.own}
        functions = tuple(dict.fromkeys(known[op] for op in self.candidates))
        positions = {op: functions.index(known[op]) for op in self.candidates}
        return functions, np.array([positions[op] for op in self.ops], np.int64)

    def dense(self) -> "DenseStage":
        functions, which = self.functions()
        return DenseStage(functions, torch.from_numpy(which), torch.from_numpy(encode(self.ops, self.magnitudes)))


def joined(stages: Sequence[Stage]) -> Stage:
    """One stage for the samples of them all, which have the same candidates."""
    ops, magnitudes = [op for stage in stages for op in stage.ops], [stage.magnitudes for stage in stages]
    return Stage(stages[0].candidates, ops, np.concatenate(magnitudes), stages[0].own)


class DenseStage(NamedTuple):
    """A stage as tensors whose shapes are the same at every step."""

    functions: tuple[Function, ...]
    which: Tensor  # [B], among the functions
    parameters: Tensor  # [B, 6]


def run_grouped(images: Tensor, stage: Stage) -> Tensor:
    """Each function on its own samples only: the least work, with shapes that change at every step."""
    functions, which = stage.functions()
    order = np.argsort(which, kind="stable")
    counts = np.bincount(which, minlength=len(functions)).tolist()
    there, back = upload(np.stack([order, order.argsort()]), images.device)
    parameters = upload(encode(stage.ops, stage.magnitudes)[order], images.device).split(counts)
    groups = zip(functions, images.index_select(0, there).split(counts), parameters, strict=True)
    results = [function(group, values) if len(group) else group for function, group, values in groups]
    return torch.cat(results).index_select(0, back)


def run_dense(images: Tensor, stage: DenseStage) -> Tensor:
    """Every function on every sample: fixed shapes, so it can be compiled into a few passes, and captured."""
    result = images
    for position, function in enumerate(stage.functions):
        result = torch.where((stage.which == position)[:, None, None, None], function(images, stage.parameters), result)
    return result


def apply(images: Tensor, ops: Sequence[str], magnitudes: Tensor | Sequence[float]) -> Tensor:
    """Applies one operation to each image.

    Args:
        images: uint8, `[B, 3, H, W]`, on any device.
        ops: An operation's name for each image. `fastdg.augment.OPERATIONS` lists the names.
        magnitudes: A magnitude for each image, in its operation's own unit.

    Returns:
        The new images, with the same shape and type.
    """
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        raise ValueError(f"images must be uint8 [B, 3, H, W], not {images.dtype} {list(images.shape)}")
    values = np.array(magnitudes.tolist() if isinstance(magnitudes, Tensor) else magnitudes, np.float64)
    if len(ops) != len(images) or values.shape != (len(images),):
        raise ValueError(
            f"{len(images)} images need as many operations and magnitudes, not {len(ops)} and {list(values.shape)}"
        )
    if not np.isfinite(values).all():
        raise ValueError("magnitudes must be finite")
    for op in ops:
        if op not in FUNCTIONS:
            raise ValueError(f"unknown operation '{op}'. {suggest(str(op), OPERATIONS)}")
    with torch.autocast(images.device.type, enabled=False):  # half precision cannot hold a pixel's position
        return run_grouped(images, Stage(OPERATIONS, list(ops), values))
