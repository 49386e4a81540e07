"""Training progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fastdg.cli.job import is_first_rank


class Silence:
    def advance(self, step: int) -> None:
        pass

    def show(self, line: dict[str, Any]) -> None:
        pass


class Lines:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._first: tuple[int, float] | None = None  # the first step of this process, and when it was done

    def advance(self, step: int) -> None:
        self._first = self._first or (step, time.monotonic())

    def show(self, line: dict[str, Any]) -> None:
        if "val_accuracy" in line:
            text = f"source validation {line['val_accuracy']:.1%}"
        else:
            text = f"{_figures(line)}  {self.time_left(line['step'])}"
        print(f"step {line['step']}/{self.steps}  {text}", file=sys.stderr)

    def time_left(self, step: int) -> str:
        """By the clock since the first step, so that it allows for evaluations but not for compiling."""
        if self._first is None or step == self._first[0]:
            return ""
        seconds = (time.monotonic() - self._first[1]) / (step - self._first[0]) * (self.steps - step)
        return f"{timedelta(seconds=round(seconds))} left"


class Bar(Lines):
    def __init__(self, steps: int, bar: Progress) -> None:
        super().__init__(steps)
        self._bar, self._task = bar, bar.add_task("starting", total=steps, left="")

    def advance(self, step: int) -> None:
        super().advance(step)
        self._bar.update(self._task, completed=step, left=self.time_left(step))

    def show(self, line: dict[str, Any]) -> None:
        if "val_accuracy" in line:
            super().show(line)
        else:
            self._bar.update(self._task, description=_figures(line))


def _figures(line: dict[str, Any]) -> str:
    wider = f"  wider {line['wider_fraction']:.0%}" if "wider_fraction" in line else ""
    return f"loss {line['loss']:.3f}{wider}  {line['images_per_second']:,.1f} images/s"


@contextmanager
def show_progress(steps: int) -> Iterator[Lines | Silence]:
    if not (is_first_rank() and sys.stderr.isatty()):
        yield Lines(steps) if is_first_rank() else Silence()
        return
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TextColumn("{task.fields[left]}")
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4) as bar:
        yield Bar(steps, bar)
