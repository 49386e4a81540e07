"""Gives names to pieces of work, so that a progress bar, a profiler or the benchmark can follow them.

Nothing is measured or shown until someone installs a tracker with `tracked_by`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

Advance = Callable[[int], None]
PERCENT, WHOLE = "%", 10**6  # the unit and the total of work that is only known as a share


class Work(NamedTuple):
    name: str
    total: int | None
    unit: str | None  # what its progress is counted in. A stage of the training step has none


Tracker = Callable[[Work], AbstractContextManager[Any]]  # for work with a unit, it may give an `Advance`

_trackers: list[Tracker] = [lambda work: nullcontext()]


@contextmanager
def tracked(name: str, total: int | None = None, unit: str | None = None) -> Iterator[Advance]:
    """Gives a function to call with each further amount done. The step's stages do not nest, so their times add up."""
    with _trackers[-1](Work(name, total, unit)) as advance:
        yield advance if unit and advance else lambda amount: None


@contextmanager
def tracked_by(tracker: Tracker) -> Iterator[None]:
    _trackers.append(tracker)
    try:
        yield
    finally:
        _trackers.pop()


def untracked() -> AbstractContextManager[None]:
    """For the parts of work that is tracked as a whole."""
    return tracked_by(_trackers[0])
