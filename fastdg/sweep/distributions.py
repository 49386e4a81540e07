"""A key's value in a random search: `loguniform(a,b)`, `uniform(a,b)` or `choice(a,b,…)`."""

import math
import re
from dataclasses import dataclass

import numpy as np

from fastdg.common.errors import UserError, suggest
from fastdg.config.checks import MAPPING_KEYS, types_of, whole_key
from fastdg.config.loading import parse_arguments
from fastdg.config.presets import METHOD_PARTS
from fastdg.run.differences import NO_SETTING, ROW_KEYS
from fastdg.sweep.recipes import CALL, split_values

KINDS = ("loguniform", "uniform", "choice")
DIGITS = 8  # that a draw keeps. Machines differ in the last bits of exp, and a sweep may go on on another one


@dataclass(frozen=True)
class Distribution:
    kind: str
    arguments: tuple[str, ...]
    is_whole: bool = False

    def __str__(self) -> str:
        return f"{self.kind}({','.join(self.arguments)})"

    def draw(self, generator: np.random.RandomState) -> str:
        """The value as the command line takes it."""
        if self.kind == "choice":
            return self.arguments[generator.randint(len(self.arguments))]
        low, high = map(float, self.arguments)
        top = high + 1 if self.is_whole and high.is_integer() else high  # so that rounding down can give `high`
        if self.kind == "uniform":
            value = generator.uniform(low, top)
        else:
            value = math.exp(generator.uniform(math.log(low), math.log(top)))
        if self.is_whole:
            return str(int(min(max(value, low), high)))
        return repr(min(max(float(f"{value:.{DIGITS}g}"), low), high))


def parse_distribution(key: str, values: list[str]) -> Distribution | None:
    """None if `values` are plain ones. Every value that a draw could have is checked here."""
    calls = [found for value in values if (found := CALL.match(value))]
    if not calls:
        return None
    kind, types = calls[0][1], types_of(whole_key(key))
    is_number = bool({int, float} & set(types))
    if kind not in KINDS:
        if is_number:
            raise UserError(f"unknown distribution '{kind}' for {key}. {suggest(kind, KINDS)}")
        return None
    text = ",".join(values)
    _check_can_be_drawn(key, text)
    if not (inside := re.fullmatch(r"\w+\((.*)\)\s*", text, re.DOTALL)) or len(values) > 1:
        raise UserError(
            f"{key}={text} is not one distribution. Give it alone, with both its parentheses. "
            'In a sweep file, put it in quotes if it stands inside { } or [ ], as in "uniform(0,1)".'
        )
    arguments = tuple(each.strip() for each in split_values(inside[1]))
    if kind == "choice":
        ends = arguments
    elif is_number or whole_key(key) != key:
        ends = _checked_ends(key, kind, arguments, is_whole=int in types)
    else:
        raise UserError(f"{key} is not a number, so it cannot be {text}. Use choice(a,b,…).")
    for value in ends:
        parse_arguments([f"{key}={value}"])
    return Distribution(kind, arguments, is_whole=int in types)


def _checked_ends(key: str, kind: str, arguments: tuple[str, ...], is_whole: bool) -> tuple[str, ...]:
    given = f"{key}={kind}({','.join(arguments)})"
    try:
        low, high = map(float, arguments)
    except ValueError:
        raise UserError(f"{given} needs two numbers, the lowest and the highest.") from None
    if not (low < high and math.isfinite(high - low)):
        raise UserError(f"{given} needs two finite numbers, with the lower one first.")
    if kind == "loguniform" and low <= 0:
        raise UserError(f"{given} must begin above 0. Raise that end, or use uniform.")
    if is_whole and not low.is_integer():
        raise UserError(f"{given} must begin at a whole number, since the key is one.")
    return (str(int(low)), str(int(high))) if is_whole else arguments


def _check_can_be_drawn(key: str, text: str) -> None:
    whole = whole_key(key)
    if whole in (*ROW_KEYS, *METHOD_PARTS, "method", "seed", "data.target", "data.root"):
        raise UserError(
            f"{key} cannot be {text}, because a report never chooses between its values. List them, as in {key}=a,b."
        )
    if whole in NO_SETTING:
        raise UserError(f"{key} cannot be {text}, because it does not change what a run learns. Give it one value.")
    if key in MAPPING_KEYS:
        raise UserError(f"{key} has entries. Draw one of them, as in {key}.NAME={text}.")
