"""Leave domains out. Each is split as DomainBed splits it, file for file, or as the data itself does, or by class."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.common.errors import UserError, listed
from fastdg.config.schema import DataConfig
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index, Ints, Mask
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.sides import OPEN, TARGET, TRAINING, VALIDATION, Sides, keep_apart
from fastdg.data.stratified import hold_out_in_turn
from fastdg.data.wilds import TRAIN, VAL
from fastdg.data.wilds_split import wilds_sets

log = logging.getLogger(__name__)

UNSEEN = -1  # the label of a class that no source has: no prediction matches it


@dataclass(frozen=True)
class Split:
    """Rows of the index. Nothing but `target` and its labels depends on what a target domain holds."""

    classes: list[str]
    label: Ints  # [N], numbered by `classes`, or with several labels by the rows of `members`
    train: dict[str, Ints]  # by source domain
    validation: dict[str, Ints]
    target: dict[str, Ints]  # empty when no domain is left out
    official: list[str]  # the domains that are split by their own parts
    members: NDArray[np.bool_] | None = None  # with several labels, the classes in each combination
    # With WILDS's split, the sets that are measured. `validation` and `target` then each hold one of them, as a whole.
    wilds: dict[str, Ints] = field(default_factory=dict)
    record: dict[str, Any] | None = None  # with data.copies, what `split_index` needs to give this split again

    @staticmethod
    def of_every_image(index: Index, classes: list[str], numbers: Mapping[str, int]) -> "Split":
        """Every domain is a target, and is measured whole. `numbers` has each known name's place in `classes`."""
        label, members = _numbered(index, numbers, len(classes))
        return Split(classes, label, {}, {}, by_domain(index, slice(None)), [], members)

    def labels_of(self, rows: Ints) -> NDArray[Any]:
        """The classes [B], or with several labels [B, C], which is 1 for each class that an image has."""
        return self.label[rows] if self.members is None else self.members[self.label[rows]].astype(np.float32)

    def class_sizes(self, rows: Ints) -> Ints:
        """How many of these source images each class has."""
        if self.members is None:
            return np.bincount(self.label[rows], minlength=len(self.classes))
        sizes: Ints = np.bincount(self.label[rows], minlength=len(self.members)) @ self.members
        return sizes

    def for_retraining(self) -> "Split":
        both = {name: np.concatenate([rows, self.validation.get(name, rows[:0])]) for name, rows in self.train.items()}
        return replace(self, train=both, validation={})


def all_rows(parts: Mapping[str, Ints]) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *parts.values()])


def hold_out(count: int, seed: int, domain_number: int, fraction: float) -> tuple[Ints, Ints]:
    """The held-out positions and the others."""
    digest = hashlib.md5(f"({seed}, {domain_number})".encode(), usedforsecurity=False).hexdigest()
    order = np.arange(count, dtype=np.int64)
    np.random.RandomState(int(digest, 16) % 2**31).shuffle(order)
    held = int(count * fraction)
    return order[:held], order[held:]


def source_domains(index: Index, config: DataConfig) -> list[str]:
    wanted = config.sources or index.domains
    return [name for name in index.domains if name in wanted and name not in config.targets]


def split_index(
    index: Index, config: DataConfig, seed: int, memory: Memory | None = None, record: dict[str, Any] | None = None
) -> Split:
    """`memory` is that of the model that the run starts from, and `record` is from a run that has begun."""
    split = _split(index, config, seed, memory or Memory(), record)
    for name in () if split.wilds else split.official:
        if name in split.train and (unassigned := np.count_nonzero(index.part[index.rows_of([name])] == 0)):
            log.warning("%s images of %s are in no part, and are left out", f"{unassigned:,}", name)
    if (config.domains_per_step or 0) > len(split.train):
        raise UserError(
            f"data.domains_per_step={config.domains_per_step} is more than the {len(split.train)} source domains. "
            "Lower it, or set it to null for all of them."
        )
    return split


def _split(index: Index, config: DataConfig, seed: int, memory: Memory, record: dict[str, Any] | None) -> Split:
    if config.added and config.split != "stratified":
        raise UserError(f"data.added needs data.split=stratified, and the split is {config.split}.")
    if sets := wilds_sets(index, config):
        train, target = by_domain(index, sets.pop(TRAIN)), {name: sets[name] for name in config.targets}
        return replace(_with_classes(index, train, {VAL: sets[VAL]}, target, index.domains), wilds=sets)
    sources = source_domains(index, config)
    if not sources:
        raise UserError(f"with {listed(config.targets)} left out, no domain is left to train on. Set data.target=null.")
    if config.copies is None:
        return _as_published(index, config, seed, sources)

    asked = [seed, config.targets, sources, config.split, config.holdout, config.copies]
    digest = hashlib.sha256(ascii(asked).encode() + index.headers["content"].tobytes()).hexdigest()[:16]
    if record and record["of"] == digest:
        sides = Sides.of_json(record)
    else:
        keep_apart(sides := _given_sides(index, config, seed, sources), index, config, seed, memory)
    train, validation, test = (by_domain(index, sides.side == side) for side in (TRAINING, VALIDATION, TARGET))
    if lost := [name for name in (*validation, *config.targets) if name not in (*train, *test)]:
        raise _too_small(lost[0], len(index.rows_of(lost[:1])), config)
    split = _with_classes(index, train, validation, test, sides.official)
    return replace(split, record=sides.as_json() | {"of": digest})


def training_sizes(index: Index, config: DataConfig, seed: int) -> list[int]:
    """The sources' training images before any copy is moved, so that a run's length does not depend on its target."""
    if config.copies is None or wilds_sets(index, config):
        return [len(rows) for rows in split_index(index, config, seed).train.values()]
    side = _given_sides(index, config, seed, sources := source_domains(index, config)).side
    counts = (np.bincount(side[index.rows_of([name])], minlength=OPEN + 1).tolist() for name in sources)
    return [each[TRAINING] + each[OPEN] - int(each[OPEN] * config.holdout) for each in counts]


def _given_sides(index: Index, config: DataConfig, seed: int, sources: list[str]) -> Sides:
    """What the data's own parts say, or DomainBed's split. The rest of the sources is open."""
    sides = Sides(np.zeros(len(index.files), np.uint8), [], {})
    for name in (each for each in index.domains if each in (*sources, *config.targets)):
        rows = index.rows_of([name])
        given = _own_split(index.part[rows], name in config.targets) if config.split == "official" else None
        sides.official += [name] if given else []
        if config.split == "domainbed":
            given = hold_out(len(rows), seed, index.domains.index(name), config.holdout)
        if name in config.targets:
            sides.side[rows[given[1]] if given else rows] = TARGET
        elif given:
            sides.side[rows[given[0]]], sides.side[rows[given[1]]] = VALIDATION, TRAINING
        else:
            sides.side[rows] = OPEN
    return sides


def by_domain(index: Index, chosen: Ints | Mask | slice) -> dict[str, Ints]:
    rows = np.arange(len(index.files))[chosen]
    return {index.domains[number]: rows[index.domain[rows] == number] for number in np.unique(index.domain[rows])}


def _as_published(index: Index, config: DataConfig, seed: int, sources: list[str]) -> Split:
    """Without data.copies. The rows keep the order of the shuffle, as DomainBed has them."""
    train: dict[str, Ints] = {}
    validation: dict[str, Ints] = {}
    test: dict[str, Ints] = {}
    official: list[str] = []
    is_held = np.zeros(len(index.files), bool)  # a target has none that are held out, and is measured whole
    if is_stratified := config.split == "stratified":
        in_sources = index.rows_of(sources)
        is_held[in_sources] = hold_out_in_turn(index, in_sources, config.holdout, seed, config.added or ())
    for number, name in enumerate(index.domains):
        rows = np.flatnonzero(index.domain == number)
        own = _own_split(index.part[rows], name in config.targets) if config.split == "official" else None
        by_class = (np.flatnonzero(is_held[rows]), np.flatnonzero(~is_held[rows])) if is_stratified else None
        held, rest = own or by_class or hold_out(len(rows), seed, number, config.holdout)
        if own:
            official.append(name)
        if name in config.targets and len(rest):
            test[name] = rows[rest]
        elif name in sources and len(held):
            train[name], validation[name] = rows[rest], rows[held]
        elif name in (*sources, *config.targets):
            raise _too_small(name, len(rows), config)
    return _with_classes(index, train, validation, test, official)


def _with_classes(
    index: Index, train: dict[str, Ints], validation: dict[str, Ints], test: dict[str, Ints], official: list[str]
) -> Split:
    # The sources alone decide the classes: one that only the target has would change the model's shape.
    in_sources = np.concatenate([*train.values(), *validation.values()])
    if len(known := np.unique(index.label[in_sources])) < 2:
        raise UserError(
            f"the source domains have one class, '{index.classes[known[0]]}', and a classifier needs two. "
            f"Is {index.root} the folder that holds the domains or the classes?"
        )
    classes = index.classes_of(in_sources)
    numbers = {name: number for number, name in enumerate(classes)}
    if unseen := [name for name in index.classes_of() if name not in numbers]:
        log.warning("only the target has the classes %s: %s", listed(unseen), fate_of_unseen(index))
    label, members = _numbered(index, numbers, len(classes))
    return Split(classes, label, train, validation, test, official, members)


def fate_of_unseen(index: Index) -> str:
    return "the figures leave those classes out" if index.multilabel else "their images count as errors"


def _numbered(index: Index, numbers: Mapping[str, int], classes: int) -> tuple[Ints, NDArray[np.bool_] | None]:
    if not index.multilabel:
        return np.array([numbers.get(name, UNSEEN) for name in index.classes], np.int64)[index.label], None
    members = np.zeros((len(index.classes), classes), bool)
    for row, label in zip(members, index.classes, strict=True):
        row[[numbers[name] for name in index.classes_in(label) if name in numbers]] = True
    return index.label, members


def _too_small(domain: str, count: int, config: DataConfig) -> UserError:
    others = "name the other domains in data.sources, or pool the small ones with data.min_domain_size"
    if config.split == "stratified" and count:
        return UserError(
            f"domain '{domain}' has too few images ({count}) or groups to keep some for validation, and some of each "
            f"class for training. Add images, {others}."
        )
    return UserError(
        f"domain '{domain}' has too few images ({count}) for data.holdout={config.holdout} to keep one for "
        f"validation. Add images, raise data.holdout, {others}."
    )


def _own_split(parts: Ints, is_target: bool) -> tuple[Ints, Ints] | None:
    """As `hold_out`, in Dassl's way. A target is its test part, or else the whole domain."""
    train, validation, test = (
        parts & flag > 0 for flag in (SplitPart.TRAIN.value, SplitPart.VALIDATION.value, SplitPart.TEST.value)
    )
    if is_target:
        used = test if test.any() else np.ones(len(parts), bool)
        return (np.flatnonzero(~used), np.flatnonzero(used)) if (validation | test).any() else None
    held = validation if validation.any() else test & ~train
    return (np.flatnonzero(held), np.flatnonzero(train & ~held)) if held.any() and (train & ~held).any() else None


def say_which(split: Split) -> None:
    """Logs which domains use their official split."""
    if split.wilds:
        how = "The step is selected on its OOD validation set, which stands for source validation"
        log.info("split as in WILDS. %s", how)
        return
    if split.official:
        log.info("split by the data's own parts: %s", listed(split.official))
    if others := [name for name in (*split.train, *split.target) if name not in split.official]:
        how = "by class" if split.record else "at random, as in DomainBed"
        log.info("no official split in %s, so images are held out %s", listed(others), how)
