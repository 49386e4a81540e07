"""WILDS's own split. Unlike any other, it validates on domains that are neither trained on nor the target."""

import numpy as np

from fastdg.common.errors import UserError, listed
from fastdg.common.paths import user_path
from fastdg.config.schema import DataConfig
from fastdg.data.index import Index, Ints
from fastdg.data.layouts.parts import WILDS_PARTS
from fastdg.data.layouts.wilds import wilds_in
from fastdg.data.synthetic import data_root
from fastdg.data.wilds import ID_TEST, TEST, TRAIN, VAL, WILDS

OWN_DOMAINS = "To hold out domains of your choice, set data.split=domainbed"


def wants_wilds_split(config: DataConfig) -> bool:
    """For code that has no index yet. `data.split` may still be `auto` there, and then the target tells."""
    is_asked_for = config.split == "official" or config.target == TEST
    return is_asked_for and wilds_in(user_path(data_root(config.root)), config) is not None


def check_wilds_keys(config: DataConfig) -> None:
    if config.target not in (None, TEST):
        raise UserError(
            f"WILDS's split has its own test set, so data.target cannot be {listed(config.targets)}. "
            f"Set data.target={TEST}, or null to leave it unmeasured. {OWN_DOMAINS}."
        )
    changing = {"data.sources": config.sources, "data.small_domains=drop": config.small_domains == "drop"}
    if key := next((key for key, is_set in changing.items() if is_set), None):
        raise UserError(f"{key} would leave out images of WILDS's split. Remove it. {OWN_DOMAINS}.")


def wilds_sets(index: Index, config: DataConfig) -> dict[str, Ints]:
    """The sets that a run uses, or none if its split is another. Without a target, it uses neither test set."""
    if index.layout in WILDS and config.split != "official" and TEST in config.targets:
        raise UserError(
            f"data.target={TEST} is a set of WILDS's own split, and data.split is {config.split}. "
            f"Set data.split=official, or make a domain the target, such as {index.domains[0]}."
        )
    if index.layout not in WILDS or config.split != "official":
        return {}
    check_wilds_keys(config)
    sets = {name: rows for name, rows in rows_by_set(index).items() if config.target or name not in (ID_TEST, TEST)}
    if lacking := [name for name in (TRAIN, VAL, *config.targets) if name not in sets]:
        title = WILDS[index.layout].title
        raise UserError(f"{index.root} has no image of {title}'s set '{lacking[0]}'. Unpack the whole archive again.")
    return sets


def rows_by_set(index: Index) -> dict[str, Ints]:
    """Of the sets that have any."""
    rows = {name: np.flatnonzero(index.part & part.value) for name, part in WILDS_PARTS.items()}
    return {name: own for name, own in rows.items() if len(own)}
