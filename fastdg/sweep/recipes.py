"""Sweep files: configs × rows × a grid. The shipped ones are the papers' tables, with their published figures."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from fastdg.common.errors import UserError, first_line
from fastdg.common.paths import user_path
from fastdg.config.limits import read_yaml_text
from fastdg.config.loading import SHIPPED

SWEEPS = SHIPPED / "sweeps"
SWAD = "swad"
SPACES = ("shipped", "none", SWAD)
CALL = re.compile(r"([A-Za-z_]\w*)\(")  # how a distribution begins

Grid = dict[str, list[str]]  # each key's values, written as on the command line


@dataclass(frozen=True)
class Arm:
    """A row of a table. Among its several values of a key, source validation chooses."""

    name: str | None = None
    grid: Grid = field(default_factory=dict)
    published: dict[str, float] = field(default_factory=dict)  # percent, by config
    published_in_domain: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    configs: list[str]
    grid: Grid = field(default_factory=dict)
    arms: list[Arm] = field(default_factory=lambda: [Arm()])
    trials: int | None = None  # of a random search
    space: str | None = None  # what it draws besides the distributions in the grids


def sweep_names() -> list[str]:
    return sorted(path.stem for path in SWEEPS.glob("*.yaml"))


def load_recipe(source: str) -> Recipe:
    """`source` is a sweep file or a run's config, either of them shipped or not."""
    path = user_path(source)
    if source in sweep_names() and not path.is_file():
        path = SWEEPS / f"{source}.yaml"
    if not path.is_file():
        return Recipe([source])
    content = read_yaml_text(path)
    try:
        tree = yaml.load(content, yaml.BaseLoader)  # which makes every scalar a string
    except yaml.YAMLError:
        tree = None  # the config's reader says where
    if not (isinstance(tree, dict) and "configs" in tree):
        return Recipe([str(path.absolute())])
    try:
        if unknown := set(tree) - {"configs", "grid", "arms", "trials", "space"}:
            raise ValueError(f"it has the unknown entry '{unknown.pop()}'")
        beside = [path.parent / name for name in _texts(tree["configs"])]
        configs = [str(file.absolute()) if file.is_file() else file.name for file in beside]
        arms = [_arm(**arm) for arm in tree.get("arms") or [{}]]
        return Recipe(configs, _grid(tree.get("grid") or {}), arms, *_search(tree.get("trials"), tree.get("space")))
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not a sweep file ({first_line(error)}). One has `configs`, a `grid` of keys, and `arms`, "
            "each with a `name` and a `grid`. A random search also has `trials`."
        ) from None


def _search(trials: Any, space: Any) -> tuple[int | None, str | None]:
    if trials is not None and not re.fullmatch(r"[1-9][0-9]{0,8}", str(trials)):
        raise ValueError(f"`trials` must be a whole number from 1 up, not '{trials}'")
    if space not in (None, *SPACES):
        raise ValueError(f"`space` must be one of {', '.join(SPACES)}, not '{space}'")
    return trials and int(trials), space


def _arm(name: str | None = None, grid: Any = None, published: Any = None, published_in_domain: Any = None) -> Arm:
    return Arm(name, _grid(grid or {}), _accuracies(published or {}), _accuracies(published_in_domain or {}))


def _accuracies(tree: Any) -> dict[str, float]:
    return {config: float(text) for config, text in tree.items()}


def _grid(tree: Any) -> Grid:
    return {key: _texts(values) for key, values in tree.items()}


def _texts(values: Any) -> list[str]:
    texts = values if isinstance(values, list) else [values]
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise ValueError(f"{values!r} is not a value or a list of values; write keys with dots")
    return texts


def parse_grid(arguments: list[str]) -> Grid:
    grid: Grid = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"'{argument}' is not key=value. Write lists like seed=0,1,2, with no spaces.")
        grid[key] = split_values(text)
    return grid


def split_values(text: str) -> list[str]:
    """A comma separates values, unless it is inside brackets, braces or a distribution's parentheses."""
    depths = {"[": 1, "{": 1, "]": -1, "}": -1} | ({"(": 1, ")": -1} if CALL.match(text) and ")" in text else {})
    values, depth = [""], 0
    for letter in text:
        depth += depths.get(letter, 0)
        if letter == "," and not depth:
            values.append("")
        else:
            values[-1] += letter
    return values
