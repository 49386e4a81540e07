"""With data.copies, no copy or group lies on two sides of the split, and nothing that a model has seen is measured."""

import base64
import logging
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.common.errors import UserError, counted, listed
from fastdg.config.schema import DataConfig
from fastdg.data.copies import copy_sets, has_copy_among, in_groups_of, is_among, units_of
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index, Ints, Mask
from fastdg.data.stratified import hold_out_by_content

log = logging.getLogger(__name__)

UNUSED, TRAINING, VALIDATION, TARGET, OPEN = range(5)  # the last is a source image that has no side yet
LEFT_OUT = {
    "copies_of_target": "{} of the sources, as copies of the target's",
    "target_in_source_group": "{} of the target, whose groups are in a source too",
    "target_trained_on": "{} of the target, which the starting model was trained on",
}


@dataclass
class Sides:
    """A run stores this, so that its split never depends on how another machine or release finds copies."""

    side: NDArray[np.uint8]  # [N]
    official: list[str]  # the domains that are split by their own parts
    left_out: dict[str, int]  # images, by the names of `LEFT_OUT`

    @staticmethod
    def of_json(stored: dict[str, Any]) -> "Sides":
        side = np.frombuffer(zlib.decompress(base64.b64decode(stored["sides"])), np.uint8)
        return Sides(side, stored["official"], stored["left_out"])

    def as_json(self) -> dict[str, Any]:
        sides = base64.b64encode(zlib.compress(self.side.tobytes(), 1)).decode()
        return {"sides": sides, "official": self.official, "left_out": self.left_out}

    def leave_out(self, rows: Ints, why: str, index: Index) -> None:
        if len(rows):
            self.side[rows], self.left_out[why] = UNUSED, len(rows)
            log.info("left out %s. One is %s", LEFT_OUT[why].format(counted(len(rows), "image")), index.files[rows[0]])


def keep_apart(sides: Sides, index: Index, config: DataConfig, seed: int, memory: Memory) -> None:
    """Gives every open image a side, and moves those that would leak. `memory` is the starting model's."""
    sources, copies = _without_the_target(sides, index, config)
    unit = units_of(copies, index.group[sources]) if index.group.any() else copies
    _reopen_spoilt_domains(sides, index, sources, unit)

    side = sides.side[sources]
    side[(side == OPEN) & is_among(index.headers["content"][sources], memory.validated)] = VALIDATION
    side[is_trained := memory.has_trained_on(index, sources, config.copies)] = TRAINING
    for settled in (VALIDATION, TRAINING):
        side[_shares(unit, side == settled) & (side != TRAINING)] = settled
    is_open = side == OPEN
    is_held = hold_out_by_content(index, sources[is_open], unit[is_open], config.holdout, seed)
    side[is_open] = np.where(is_held, VALIDATION, TRAINING)
    sides.side[sources] = side

    sizes = np.bincount(copies)
    if copied := int(sizes[sizes > 1].sum()):
        sets = counted(int(np.count_nonzero(sizes > 1)), "set")
        log.info("%s source images are copies or near-copies, in %s that each stay on one side", f"{copied:,}", sets)
    if is_trained.any():
        log.info("the starting model has learnt from %s source images, which stay in training", f"{is_trained.sum():,}")
    if VALIDATION not in side:
        raise _nothing_to_validate_on(len(sources), len(np.unique(unit)), int(is_trained.sum()))
    _measure_only_the_unseen(sides, index, config, sources, memory)


def _without_the_target(sides: Sides, index: Index, config: DataConfig) -> tuple[Ints, Ints]:
    """The sources' rows, and their sets of copies. This is all that the target does to training."""
    sources = np.flatnonzero((sides.side != UNUSED) & (sides.side != TARGET))
    copies = copy_sets(index, sources, config.copies)
    leaks = _shares(copies, has_copy_among(index, sources, index.rows_of(config.targets), config.copies))
    if leaks.any() and len(np.unique(index.label[sources[~leaks]])) < 2:
        raise UserError(
            f"{leaks.sum():,} of the {len(sources):,} source images are copies of the target's, such as "
            f"{index.files[sources[leaks][0]]}, which leaves too little to train on. Choose another data.target. If "
            "the images only look alike, set data.copies=identical, and if the copies are meant, data.copies=ignore."
        )
    sides.leave_out(sources[leaks], "copies_of_target", index)
    return sources[~leaks], copies[~leaks]


def _reopen_spoilt_domains(sides: Sides, index: Index, sources: Ints, unit: Ints) -> None:
    """A validation image that belongs with a training image joins it. If most do, the domain is split anew."""
    side, domain = sides.side[sources], index.domain[sources]
    crosses = _shares(unit, side == TRAINING) & (side == VALIDATION)
    for number in np.unique(domain[crosses]):
        name, own = index.domains[number], domain == number
        moved, held = np.count_nonzero(crosses & own), np.count_nonzero(own & (side == VALIDATION))
        fate = "they are trained on"
        if 2 * moved > held:
            fate = "that domain is split anew"
            sides.side[sources[own]], sides.official = OPEN, [each for each in sides.official if each != name]
        message = "%s of the %s validation images of %s are copies of training images or in their groups, so %s"
        log.info(message, f"{moved:,}", f"{held:,}", name, fate)


def _measure_only_the_unseen(sides: Sides, index: Index, config: DataConfig, sources: Ints, memory: Memory) -> None:
    target = np.flatnonzero(sides.side == TARGET)
    is_trained = memory.has_trained_on(index, target, config.copies)
    in_group = in_groups_of(index, target, sources) & ~is_trained
    emptied = np.setdiff1d(index.domain[target], index.domain[target[~is_trained & ~in_group]])
    if names := listed([index.domains[number] for number in emptied]):
        why, cure = "the starting model was trained on them", "start from a model that has not seen it"
        if in_group.any():
            why, cure = "their groups are in the sources too", "name no groups (data.group_pattern, data.columns.group)"
        raise UserError(
            f"no image of the target {names} can be measured: {why}. Choose another data.target, or {cure}."
        )
    sides.leave_out(target[is_trained], "target_trained_on", index)
    sides.leave_out(target[in_group], "target_in_source_group", index)


def _shares(unit: Ints, is_marked: Mask) -> Mask:
    """Whether each image's unit has a marked image."""
    found: Mask = (np.bincount(unit, is_marked) > 0)[unit]
    return found


def _nothing_to_validate_on(images: int, units: int, trained: int) -> UserError:
    why = f"the sources have too few images ({images}) to keep some of each class for training too. Add images"
    if trained:
        why = f"the starting model was trained on {trained:,} of the {images:,} source images. Add new images"
    elif units < images:
        why = (
            f"the {images:,} source images form only {counted(units, 'group')} of copies, scenes or patients. Add "
            "other images. If they only look alike, set data.copies=identical, or data.copies=ignore"
        )
    return UserError(f"no image is left for validation: {why}.")
