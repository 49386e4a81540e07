"""What a sweep's worker keeps from one run for the next. Any other process keeps nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_shelves: list[dict[str, tuple[object, Any]]] = []


@contextmanager
def keeping() -> Iterator[None]:
    _shelves.append({})
    try:
        yield
    finally:
        _shelves.pop()


def kept(kind: str, key: object, make: Callable[[], T]) -> T:
    """The last value of that kind if it had an equal key, or else a new one. So memory does not grow with the runs."""
    shelf = _shelves[-1] if _shelves else {}
    if kind not in shelf or shelf[kind][0] != key:
        shelf.pop(kind, None)  # first, since both may not fit
        shelf[kind] = key, make()
    value: T = shelf[kind][1]
    return value
