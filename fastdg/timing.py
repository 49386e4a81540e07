"""Names for the stages of a run. They cost nothing until a profiler or the benchmark watches them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Watcher = Callable[[str], AbstractContextManager[object]]

_watchers: list[Watcher] = [nullcontext]


def timed(stage: str) -> AbstractContextManager[object]:
    """Stages do not nest, so their times add up."""
    return _watchers[-1](stage)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()
