"""Progress on stderr: a bar on a terminal, and plain lines anywhere else. rich is imported late, for a quick --help."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from fastdg.cli.torchrun import is_first_rank
from fastdg.common.tracking import Advance, Work
from fastdg.run.formats import POOLED_FIGURES

SECONDS_BETWEEN_LINES = 10


class TrainingProgress:
    """Prints each line of metrics. With a `bar`, it prints only the validations, and the bar shows the rest."""

    def __init__(self, steps: int, bar: Any = None) -> None:
        self.steps, self._bar = steps, bar
        self._task = bar.add_task("starting", total=steps, left="") if bar else None
        self._first: tuple[int, float] | None = None  # the first step of this process, and when it was done

    def advance(self, step: int) -> None:
        if self._first is None:
            self._first = step, time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=step, left=self.time_left(step))

    def show(self, line: dict[str, Any]) -> None:
        if not is_first_rank():
            return
        step = f"step {line['step']}/{self.steps}"
        if "val_accuracy" in line:
            score = line.get("val_score", line["val_accuracy"])
            # With several labels, accuracy is strict and says little. Nor does it show what WILDS selects by.
            shown = [name for name in ("present_macro_f1", "worst_region") if line.get(f"val_{name}") == score]
            shown = ["mean_average_precision"] if "val_mean_average_precision" in line else shown[-1:]
            more = "".join(f", {POOLED_FIGURES[name]} {line[f'val_{name}']:.1%}" for name in shown)
            if not math.isclose(score, line["val_accuracy"]) and all(line[f"val_{name}"] != score for name in shown):
                more += f", loss {-score:.4f}" if score < 0 else f", {score:.1%} by the figure that selects"
            print(f"{step}  source validation {line['val_accuracy']:.1%}{more}", file=sys.stderr)
            return
        wider = f"  wider {line['wider_fraction']:.0%}" if "wider_fraction" in line else ""
        metrics = f"loss {line['loss']:.3f}{wider}  {line['images_per_second']:,.1f} images/s"
        if self._bar:
            self._bar.update(self._task, description=metrics)
        else:
            print(f"{step}  {metrics}  {self.time_left(line['step'])}", file=sys.stderr)

    def time_left(self, step: int) -> str:
        """Estimated from the time since the first step, which includes evaluations and leaves out compiling."""
        if self._first is None or step == self._first[0]:
            return ""
        seconds = (time.monotonic() - self._first[1]) / (step - self._first[0]) * (self.steps - step)
        return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def show_progress(steps: int) -> Iterator[TrainingProgress]:
    if not (is_first_rank() and sys.stderr.isatty()):
        yield TrainingProgress(steps)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TextColumn("{task.fields[left]}")
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4) as bar:
        yield TrainingProgress(steps, bar)


def show_work(work: Work) -> AbstractContextManager[Advance | None]:
    """The tracker for indexing, downloads and sweeps."""
    if work.unit is None:  # a stage of the training step, which has its own bar
        return nullcontext()
    return _work_as_bar(work) if sys.stderr.isatty() else _work_as_lines(work)


def _amount(done: int, work: Work) -> str:
    scale, unit = (1e6, "MB") if work.unit == "bytes" else (1, work.unit)
    total = f" of {work.total / scale:,.0f}" if work.total else ""
    return f"{done / scale:,.0f}{total} {unit}"


@contextmanager
def _work_as_lines(work: Work) -> Iterator[Advance]:
    began = time.monotonic()
    due = began + 2
    done = 0

    def advance(more: int) -> None:
        nonlocal done, due
        done += more
        if (now := time.monotonic()) > due:
            due = now + max(SECONDS_BETWEEN_LINES, (now - began) / 10)  # ever less often: a sweep takes days
            print(f"{work.name}: {_amount(done, work)}", file=sys.stderr)

    yield advance


@contextmanager
def _work_as_bar(work: Work) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), TextColumn("{task.fields[amount]}"), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=True) as bar:
        task = bar.add_task(work.name, total=work.total, amount="")

        def advance(more: int) -> None:
            done = int(bar.tasks[0].completed) + more
            bar.update(task, completed=done, amount=_amount(done, work))

        yield advance
