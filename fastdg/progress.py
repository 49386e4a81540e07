"""Messages and progress: a bar in a notebook or on a terminal, and plain lines on stderr anywhere else."""

import html
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from fastdg.common.tracking import PERCENT, WHOLE, Advance, Work
from fastdg.run.formats import POOLED_FIGURES

SECONDS_BETWEEN_LINES = 10
DRAWINGS_PER_SECOND = 4

Bar = Callable[[int, str], None]  # takes the amount done, and the text beside the bar


def print_message(record: logging.LogRecord) -> None:
    # sys.stderr is looked up each time: a progress bar replaces it, to keep lines above itself.
    print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


class _UnlessLogged(logging.Handler):
    """Passes a message to the program's own logging if that would have taken it, and prints it if not."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers and logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)
        else:
            print_message(record)


@contextmanager
def show_messages() -> Iterator[None]:
    """For a call from Python. If the program has set up the logger `fastdg` itself, that stands."""
    logger, handler = logging.getLogger("fastdg"), _UnlessLogged()
    if logger.handlers or logger.level or not logger.propagate:
        yield
        return
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
        logger.propagate = True


class TrainingProgress:
    """Prints each line of metrics. With a `bar`, it prints only the validations, and the bar shows the rest."""

    def __init__(self, steps: int, bar: Bar | None = None, is_shown: bool = True) -> None:
        self._steps, self._bar, self._is_shown = steps, bar, is_shown
        self._clock, self._metrics = _Clock(steps), ""

    def advance(self, step: int) -> None:
        left = self._clock.left(step)
        if self._bar:
            self._bar(step, f"{step}/{self._steps}  {self._metrics}  {left}")

    def show(self, line: dict[str, Any]) -> None:
        if not self._is_shown:
            return
        step = f"step {line['step']}/{self._steps}"
        if "val_accuracy" in line:
            print(f"{step}  {_validation(line)}", file=sys.stderr)
            return
        wider = f"  wider {line['wider_fraction']:.0%}" if "wider_fraction" in line else ""
        self._metrics = f"loss {line['loss']:.3f}{wider}  {line['images_per_second']:,.1f} images/s"
        if self._bar:
            self.advance(line["step"])
        else:
            print(f"{step}  {self._metrics}  {self._clock.left(line['step'])}", file=sys.stderr)


def _validation(line: dict[str, Any]) -> str:
    score = line.get("val_score", line["val_accuracy"])
    # With several labels, accuracy is strict and says little. Nor does it show what WILDS selects by.
    shown = [name for name in ("present_macro_f1", "worst_region") if line.get(f"val_{name}") == score]
    shown = ["mean_average_precision"] if "val_mean_average_precision" in line else shown[-1:]
    more = "".join(f", {POOLED_FIGURES[name]} {line[f'val_{name}']:.1%}" for name in shown)
    if not math.isclose(score, line["val_accuracy"]) and all(line[f"val_{name}"] != score for name in shown):
        more += f", loss {-score:.4f}" if score < 0 else f", {score:.1%} by the figure that selects"
    return f"source validation {line['val_accuracy']:.1%}{more}"


class _Clock:
    """Estimates from the time since the first amount was done, which leaves out compiling and what was resumed."""

    def __init__(self, total: int | None) -> None:
        self._total, self._first, self._since = total, 0, 0.0

    def left(self, done: int) -> str:
        if not self._first:
            self._first, self._since = done, time.monotonic()
        if not self._total or done == self._first:
            return ""
        seconds = (time.monotonic() - self._since) / (done - self._first) * max(0, self._total - done)
        return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def show_progress(steps: int) -> Iterator[TrainingProgress]:
    with _bar(steps, "starting", stays=True) as bar:
        yield TrainingProgress(steps, bar)


def hide_progress(steps: int) -> AbstractContextManager[TrainingProgress]:
    return nullcontext(TrainingProgress(steps, is_shown=False))


def show_work(work: Work) -> AbstractContextManager[Advance | None]:
    """The tracker for indexing, downloads and sweeps. A stage of the training step has no unit, and is not shown."""
    return _shown(work) if work.unit else nullcontext()


@contextmanager
def _shown(work: Work) -> Iterator[Advance]:
    scale, unit = {"bytes": (1e6, " MB"), PERCENT: (WHOLE / 100, PERCENT)}.get(str(work.unit), (1, f" {work.unit}"))
    total = f" of {work.total / scale:,.0f}" if work.total and work.unit != PERCENT else ""
    began, clock = time.monotonic(), _Clock(work.total)
    done, due = 0, began + 2

    def advance(more: int) -> None:
        nonlocal done, due
        done += more
        text = f"{work.name}: {done / scale:,.0f}{total}{unit}  {clock.left(done)}".rstrip()
        if bar:
            bar(done, text)
        elif (now := time.monotonic()) > due:
            due = now + max(SECONDS_BETWEEN_LINES, (now - began) / 10)  # ever less often: a sweep takes days
            print(text, file=sys.stderr)

    with _bar(work.total, work.name, stays=False) as bar:
        yield advance


def _bar(total: int | None, text: str, stays: bool) -> AbstractContextManager[Bar | None]:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _in_a_notebook(ipython.display.DisplayHandle(), total, text, stays)
    return _on_a_terminal(total, text, stays) if sys.stderr and sys.stderr.isatty() else nullcontext()


@contextmanager
def _on_a_terminal(total: int | None, text: str, stays: bool) -> Iterator[Bar]:
    from rich.console import Console  # imported late, for a quick --help
    from rich.progress import BarColumn, Progress, TextColumn

    columns, console = (BarColumn(), TextColumn("{task.description}", markup=False)), Console(stderr=True)
    with Progress(
        *columns, console=console, redirect_stdout=False, transient=not stays, refresh_per_second=DRAWINGS_PER_SECOND
    ) as progress:
        task = progress.add_task(text, total=total)
        yield lambda done, text: progress.update(task, completed=done, description=text)


@contextmanager
def _in_a_notebook(output: Any, total: int | None, text: str, stays: bool) -> Iterator[Bar]:
    """Plain HTML, which needs no widgets and is kept with the notebook. Brief work is never drawn."""
    latest, send = (0, text), output.display
    due = time.monotonic() + (0 if stays else 1)

    def draw() -> None:
        nonlocal send, due
        done, text = latest
        amounts = f' value="{done}" max="{total}"' if total else ""
        send({"text/plain": text, "text/html": f"<progress{amounts}></progress> {html.escape(text)}"}, raw=True)
        send, due = output.update, time.monotonic() + 1 / DRAWINGS_PER_SECOND

    def update(done: int, text: str) -> None:
        nonlocal latest
        latest = done, text
        if time.monotonic() >= due:
            draw()

    update(*latest)
    try:
        yield update
    finally:
        if stays:
            draw()
        elif send == output.update:
            send({"text/plain": "", "text/html": ""}, raw=True)
