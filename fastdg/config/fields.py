"""A key's default, with the values that it may take."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, TypeVar

T = TypeVar("T")


def one_of(default: T, *others: T) -> T:
    return field(default=default, metadata={"choices": (default, *others)})


def auto_or_bool() -> bool | str:
    return field(default="auto", metadata={"choices": ("auto", True, False)})


def bounded(default: T, wording: str, holds: Callable[[Any], bool]) -> T:
    return field(default=default, metadata={"range": (wording, holds)})


def at_least(least: float, default: T) -> T:
    return bounded(default, f"at least {least}", lambda value: value >= least)


def between(least: float, most: float, default: T) -> T:
    return bounded(default, f"from {least} to {most}", lambda value: least <= value <= most)


def positive(default: T) -> T:
    return bounded(default, "above 0", lambda value: value > 0)


def below_one(default: T) -> T:
    return bounded(default, "at least 0 and below 1", lambda value: 0 <= value < 1)
