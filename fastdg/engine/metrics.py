"""What a run measures as it trains: the lines of metrics.jsonl, and what has been gathered for the next line."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdg.augment.stages import Stage
from fastdg.common.errors import Diverged
from fastdg.engine.choices import Choices
from fastdg.evaluation import Evaluation
from fastdg.runtime.device import Runtime
from fastdg.runtime.ranks import Shard

Line = dict[str, Any]


class Totals(NamedTuple):
    """A step's metrics and choices for the whole batch, in one tensor, so that they take one exchange and one copy."""

    names: tuple[str, ...]
    values: Tensor

    @property
    def metrics(self) -> dict[str, Tensor]:
        """Scalars on the device."""
        return dict(zip(self.names, self.values[: len(self.names)], strict=True))

    @property
    def chose_wider(self) -> Tensor:
        """1 for each wider view that DCAug chose. It is empty without DCAug."""
        return self.values[len(self.names) :]


def add_up(losses: dict[str, Tensor], chose_wider: Tensor | None, shard: Shard) -> Totals:
    """Sums this rank's part with the others'."""
    if chose_wider is None:
        return Totals(tuple(losses), shard.ranks.sum(torch.stack([*losses.values()])))
    metrics = {"wider_fraction": chose_wider.sum() / shard.total} | losses
    values = torch.cat([torch.stack([*metrics.values()]), shard.spread(chose_wider.float())])
    return Totals(tuple(metrics), shard.ranks.sum(values))


class Metrics:
    """Each step's values stay on the device until a line or a checkpoint needs them."""

    def __init__(self, choices: Choices, runtime: Runtime) -> None:
        self.choices = choices
        self.throughput = Throughput(runtime.synchronize)
        self._hardware = f"{runtime.ranks.count} x {runtime.device_name()}"
        self._unread: dict[int, Totals] = {}
        self._unlogged: list[dict[str, float]] = []

    def add_step(self, step: int, totals: Totals, policy: list[Stage], images: int) -> None:
        self._unread[step] = totals
        self.throughput.images += images
        if len(totals.chose_wider):
            self.choices.add(totals.chose_wider, policy)

    def log_line(self, step: int) -> Line | None:
        """The means since the last such line, if a step has been taken since."""
        rows, self._unlogged = self._read(), []
        if not rows:
            return None
        line: Line = {"step": step}
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row[name] for row in rows if name in row]
            line[name] = sum(values) / len(values)
        if by_domain := self.choices.take_by_domain():
            line["wider_by_domain"] = by_domain
        line["images_per_second"] = self.throughput.rate()
        return line

    def state_dict(self) -> dict[str, Any]:
        """Raises if a loss was not finite, so that the last good checkpoint stays."""
        throughput = {"on": self._hardware, "images_and_seconds": self.throughput.totals()}
        return {"unlogged": self._read(), "choices": self.choices.state_dict(), "throughput": throughput}

    def load_state_dict(self, state: dict[str, Any], finished: bool) -> None:
        self._unlogged = state["unlogged"]
        self.choices.load_state_dict(state["choices"])
        # A rate belongs to one kind of machine. With no step left, the earlier one is all there is.
        if state["throughput"]["on"] == self._hardware or finished:
            self.throughput.earlier_images, self.throughput.earlier_seconds = state["throughput"]["images_and_seconds"]

    def _read(self) -> list[dict[str, float]]:
        unread, self._unread = self._unread, {}
        scalars = [totals.values[: len(totals.names)] for totals in unread.values()]
        values = iter(torch.cat(scalars).tolist() if scalars else [])
        for step, totals in unread.items():
            row = {name: next(values) for name in totals.names}
            for name, value in row.items():
                if not math.isfinite(value):
                    raise _diverged(name.replace("_", " "), value, step)
            self._unlogged.append(row)
        return self._unlogged


def evaluation_line(step: int, scores: Evaluation) -> Line:
    if not math.isfinite(scores.loss):
        raise _diverged("validation loss", scores.loss, step, in_training=False)
    line = {"step": step, "val_accuracy": scores.accuracy, "val_loss": scores.loss}
    line |= {f"val_{name}": value for name, value in scores.figures.items()}
    return line | {"val_score": scores.score, "val_by_domain": scores.by_domain}


def _diverged(name: str, value: float, step: int, in_training: bool = True) -> Diverged:
    error = Diverged(
        f"the {name} is {value} at step {step}, which is not finite. "
        "Lower optim.lr; with fp16, try train.precision=bf16 or fp32."
    )
    error.step, error.in_training = step, in_training
    return error


class Throughput:
    """Images a second, without evaluation and without a job's first step, which compiles and fills the loader."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._start = time.perf_counter()
        self.images = 0
        self.earlier_images, self.earlier_seconds = 0.0, 0.0  # from before a resume

    def restart(self) -> None:
        self._start, self.images = self._now(), 0

    def totals(self) -> tuple[float, float]:
        """Images and seconds."""
        return self.earlier_images + self.images, self.earlier_seconds + self._now() - self._start

    def rate(self) -> float:
        images, seconds = self.totals()
        return images / seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = self._now()
        try:
            yield
        finally:
            self._start += time.perf_counter() - began

    def _now(self) -> float:
        self._synchronize()
        return time.perf_counter()
