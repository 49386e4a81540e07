"""The failures that are shown as one message, without a traceback."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from signal import Signals

from fastdg.common.likeness import meant_by

MOST_LISTED = 16  # choices
MOST_LISTED_WITHOUT_HINT = 64
MOST_NAMED = 10  # files, classes or domains in one message
LONGEST_QUOTE = 1000  # characters
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate|ALLOC_FAILED|bad_alloc", re.IGNORECASE)


class UserError(ValueError):
    """A mistake in what was asked for. The message names the cause and the cure."""


class Damaged(UserError):
    """A stored file is there, and does not hold what fastdg wrote."""


class TrainingError(RuntimeError):
    """A run that began and cannot go on."""


class Diverged(TrainingError):
    """A loss is not finite. The same settings would only fail again."""

    step = 0
    in_training = True  # or else only the weights that were validated are at fault


class Paused(Exception):
    """The run has reached the step at which a sweep wants to judge it, and can be resumed."""


class Drifted(Exception):
    """`audit --fail-on-drift` has found drift, and has said so."""


class Stopped(Exception):
    """A signal has asked the run to stop where it can be resumed."""

    def __init__(self, signal: Signals) -> None:
        super().__init__(signal)
        self.signal = signal


def exit_status(error: Exception) -> int:
    if isinstance(error, Stopped):
        return 128 + error.signal
    return 3 if isinstance(error, Drifted) else 2 if isinstance(error, UserError) else 1


def check_format(path: Path, found: int, newest_known: int) -> None:
    if found > newest_known:
        raise UserError(f"{path} has format {found}, which needs a newer fastdg.")


def check_range(name: str, value: float | None, least: float, most: float = math.inf) -> None:
    if value is not None and not (least <= value <= most and value != math.inf):
        allowed = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise UserError(f"{name} {value} is out of range: it must be {allowed}.")


def suggest(name: str, choices: Iterable[str]) -> str:
    """The sentences that end an "unknown name" message: what may have been meant, and what the choices are."""
    choices = list(dict.fromkeys(choices))
    hint = did_you_mean(meant_by(name, choices))
    if len(choices) == 1:
        return hint or f"The only choice is '{choices[0]}'."
    if 0 < len(choices) <= (MOST_LISTED if hint else MOST_LISTED_WITHOUT_HINT):
        return f"{hint} The choices are: {', '.join(choices)}.".strip()
    return hint or (f"It is like none of the {len(choices):,} choices." if choices else "")


def did_you_mean(names: Sequence[str]) -> str:
    quoted = "' or '".join(names)
    return f"Did you mean '{quoted}'?" if names else ""


def listed(names: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return separator.join(names[:MOST_NAMED]) + more


def counted(count: int, noun: str) -> str:
    """For a noun whose plural ends in s."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def is_out_of_memory(error: Exception) -> bool:
    """Goes by the message, because torch's allocators, cuDNN and DALI have no error type in common."""
    if isinstance(error, RuntimeError):
        return bool(OUT_OF_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:LONGEST_QUOTE] if lines else type(error).__name__
