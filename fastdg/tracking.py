"""Progress of long work other than training. Nothing shows until a command says how."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Advance = Callable[[int], None]
Tracker = Callable[[str, int | None, str], AbstractContextManager[Advance]]

_trackers: list[Tracker] = [lambda what, total, unit: nullcontext(lambda more: None)]


def tracked(what: str, total: int | None = None, unit: str = "files") -> AbstractContextManager[Advance]:
    """Gives a function to call with each further amount done."""
    return _trackers[-1](what, total, unit)


@contextmanager
def tracked_by(tracker: Tracker) -> Iterator[None]:
    _trackers.append(tracker)
    try:
        yield
    finally:
        _trackers.pop()
