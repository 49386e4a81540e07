"""What the loop measures between two lines of the log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastdg.errors import TrainingError


class Figures:
    """Keeps each step's figures on the device until they are wanted."""

    def __init__(self) -> None:
        self._by_step: dict[int, dict[str, Tensor]] = {}

    def add(self, step: int, figures: dict[str, Tensor]) -> None:
        self._by_step[step] = figures

    def take_means(self) -> dict[str, float]:
        """The means since the last call. Raises at the first step whose loss was not finite."""
        by_step, self._by_step = self._by_step, {}
        names = list(next(iter(by_step.values())))
        table = torch.stack([figures[name] for figures in by_step.values() for name in names]).view(-1, len(names))
        rows = table.tolist()
        for step, row in zip(by_step, rows, strict=True):
            for name, value in zip(names, row, strict=True):
                if not math.isfinite(value):
                    raise diverged(f"the {name.replace('_', ' ')} is {value}", step)
        return {name: sum(row[column] for row in rows) / len(rows) for column, name in enumerate(names)}


def diverged(symptom: str, step: int) -> TrainingError:
    return TrainingError(
        f"{symptom} at step {step}, which is not finite. Lower optim.lr; with fp16, try train.precision=bf16 or fp32."
    )


class Throughput:
    """Images a second, without evaluation and without the first step, which compiles and fills the loader."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._start = time.perf_counter()
        self._images = 0

    def add(self, images: int) -> None:
        self._images += images

    def restart(self) -> None:
        self._start, self._images = self._now(), 0

    def rate(self) -> float:
        return self._images / (self._now() - self._start)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = self._now()
        yield
        self._start += self._now() - began

    def _now(self) -> float:
        self._synchronize()
        return time.perf_counter()
