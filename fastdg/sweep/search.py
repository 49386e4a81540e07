"""Random search: which keys a run draws, and their values in each trial. configs/search/spaces.yaml has the ranges."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from fastdg.config import domainbed
from fastdg.config.checks import as_given
from fastdg.config.loading import SHIPPED
from fastdg.config.schema import Config
from fastdg.config.spelling import spelled
from fastdg.sweep.distributions import DIGITS, Distribution, parse_distribution
from fastdg.sweep.recipes import Grid

SPACES = SHIPPED / "search" / "spaces.yaml"
GIVEN, OURS = "given", "fastdg"  # as the source of a range
LOOKS = 20  # how many of a registry's draws show which keys it draws


@dataclass(frozen=True)
class Registered:
    """Whatever DomainBed's registry draws for a key. Only its code knows the range."""

    keys_for: Callable[[int], dict[str, Any]]
    kind = "registry"
    arguments = ()

    def __str__(self) -> str:
        return "hparams_registry"

    def draw(self, key: str, seed: int) -> str:
        value = self.keys_for(seed)[key]
        return domainbed.as_option(float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value)


class Range(NamedTuple):
    distribution: Distribution | Registered
    source: str


Space = dict[str, Range]


def separate(grids: list[Grid]) -> tuple[Grid, Space]:
    """The plain values and the distributions. A later grid wins, and a single value that it beats stays for trial 0."""
    grid: Grid = {}
    space: Space = {}
    for key, values in (item for each in grids for item in each.items()):
        if distribution := parse_distribution(key, values):
            space[key] = Range(distribution, GIVEN)
            if len(grid.get(key, ())) > 1:
                del grid[key]
        else:
            grid[key] = values
            space.pop(key, None)
    return grid, space


def shipped_space(config: Config, own_root: str | None) -> Space:
    """`own_root` is the config's data.root, which names the data set even if the command has put it elsewhere."""
    keys = as_given(config)

    def holds(key: str, wanted: str | list[str]) -> bool:
        values = wanted if isinstance(wanted, list) else [wanted]
        if key == "data.root":
            return any(Path(root).name in values for root in (config.data.root, own_root) if root)
        return spelled(key, keys[key]) in values

    found: dict[str, Range | None] = {}
    for entry in _shipped()["spaces"]:
        if all(holds(key, wanted) for key, wanted in entry.get("when", {}).items()):
            found |= {key: Range(each, entry["source"]) if each else None for key, each in entry["draw"].items()}
    if config.objective.is_domainbeds:
        found = {key: each for key, each in found.items() if key not in domainbed.SHARED} | _registered(
            config, own_root
        )
    return {key: each for key, each in found.items() if each and key not in config.unsized and not config.ignores(key)}


def swad_grid() -> Grid:
    return dict(_shipped()["swad"])


def _registered(config: Config, own_root: str | None) -> Space:
    keys_for = cache(partial(domainbed.trial_keys, config, domainbed.dataset_of(config, [own_root])))
    drawn = [key for key, value in keys_for(None).items() if any(keys_for(n)[key] != value for n in range(LOOKS))]
    return dict.fromkeys(drawn, Range(Registered(keys_for), "DomainBed"))


def draw(space: Space, seed: int, trial: int) -> dict[str, str]:
    """Each key has a generator of its own, seeded as in DomainBed, so no draw depends on which other keys there are."""
    names = {key: own[0] for key, own in domainbed.SHARED.items()} | _shipped()["names_in_domainbed"]
    of_trial = _hashed(trial, seed)
    return {
        key: each.draw(key, of_trial)
        if isinstance(each, Registered)
        else each.draw(np.random.RandomState(_hashed(of_trial, names.get(key, key))))
        for key, (each, _) in space.items()
    }


def _hashed(*parts: object) -> int:
    return int(hashlib.md5(repr(parts).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


@cache
def _shipped() -> Any:
    tree = yaml.load(SPACES.read_text(encoding="utf-8"), yaml.BaseLoader)
    for entry in tree["spaces"]:
        entry["draw"] = {key: parse_distribution(key, [text]) for key, text in entry["draw"].items()}
    return tree
