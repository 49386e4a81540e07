"""Keys as a program gives them. Their values may also be paths, tuples, sets, ranges or arrays."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from fastdg.common.errors import UserError
from fastdg.config.checks import NAME_KEYS, flatten, types_of, whole_key
from fastdg.config.loading import parse_arguments
from fastdg.config.presets import Settings
from fastdg.config.spelling import as_argument


def python_settings(keys: Mapping[str, Any] | None) -> Settings:
    return parse_arguments(as_arguments(keys))


def as_arguments(keys: Mapping[str, Any] | None) -> list[str]:
    """As `fastdg train` takes them."""
    return [f"{key}={_text(key, value)}" for key, value in _plain_keys(keys).items()]


def as_grid(keys: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """As a sweep takes them: a list holds the values to try."""
    lists = {key: value if isinstance(value, list) else [value] for key, value in _plain_keys(keys).items()}
    if empty := [key for key, values in lists.items() if not values]:
        raise UserError(f"{empty[0]} is an empty list. Give it one value or more.")
    return {key: [_text(key, value) for value in values] for key, values in lists.items()}


def _plain_keys(keys: object) -> Settings:
    if not isinstance(keys, Mapping | None):
        cure = 'Write them like {"optim.lr": 5e-5}, and give the images as data=…'
        raise UserError(f"the keys are a {type(keys).__name__}, and must be a dictionary. {cure}.")
    flat = flatten(keys or {})
    for key in flat:
        types_of(whole_key(key))  # refuses an unknown one
    return {key: _plain(key, value) for key, value in flat.items()}


def _plain(key: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(_plain(key, name)): _plain(key, each) for name, each in value.items()}
    if isinstance(value, Collection):
        items = [_plain(key, each) for each in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    cure = "Put your code in a file, and name it as 'FILE.py:Name'" if callable(value) else "Give text or a number"
    raise UserError(f"{key} is a {type(value).__name__}, which a run cannot store. {cure}.")


def _text(key: str, value: Any) -> str:
    if key in NAME_KEYS and isinstance(value, str) and ("," in value or value.startswith(("[", "{"))):
        value = [value]  # one name, whatever it holds
    return as_argument(key, value).removeprefix(f"{key}=")
