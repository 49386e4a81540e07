"""What keys and methods are declared with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Needs:
    """What a method needs of a run. A run that lacks it is refused, with the reason.

    Attributes:
        domains: The fewest source domains in a step.
        images_per_domain: The fewest images of each.
        sampling: `by_domain` if a step's images must come by domain, and `every_source` if every source must be there.
        one_label: Whether each image must have exactly one class.
        sources_apart: Whether the classifier runs on some sources at a time, which live batch norm does not suit.
        same_work: False if its draws decide what work a step does, so that no CUDA graph can hold it.
        also: For each further need, in the words that follow "it needs", a test of the run's config.
    """

    domains: int = 1
    images_per_domain: int = 1
    sampling: Literal["any", "by_domain", "every_source"] = "any"
    one_label: bool = False
    sources_apart: bool = False
    same_work: bool = True
    also: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)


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


def share(default: T) -> T:
    return bounded(default, "above 0 and at most 1", lambda value: 0 < value <= 1)


def below_one(default: T) -> T:
    return bounded(default, "at least 0 and below 1", lambda value: 0 <= value < 1)


def only_with(key: str, value: object, declared: T) -> T:
    """It has an effect only while another key of its section has that value."""
    own: Any = declared
    result: T = field(default=own.default, metadata={**own.metadata, "only_with": (key, value)})
    return result
