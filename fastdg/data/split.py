"""Leave domains out. Each is split as DomainBed splits it, file for file, or as the data itself does, or by class."""

import hashlib
import logging
from dataclasses import dataclass, replace

import numpy as np

from fastdg.common.errors import UserError, listed
from fastdg.config.schema import DataConfig
from fastdg.data.index import Index, Ints
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.stratified import hold_out_stratified

log = logging.getLogger(__name__)

UNSEEN = -1  # the label of a class that no source has: no prediction matches it


@dataclass(frozen=True)
class Split:
    """Rows of the index. Nothing but `target` and its labels depends on what a target domain holds."""

    classes: list[str]
    label: Ints  # [N], numbered by `classes`
    train: dict[str, Ints]  # by source domain
    validation: dict[str, Ints]
    target: dict[str, Ints]  # empty when no domain is left out
    official: list[str]  # the domains that are split by their own parts

    @staticmethod
    def of_every_image(index: Index, classes: list[str], label: Ints) -> "Split":
        """Every domain is a target, and is measured whole."""
        rows = {name: np.flatnonzero(index.domain == index.domains.index(name)) for name in index.counts()}
        return Split(classes, label, {}, {}, dict(rows), [])

    def for_retraining(self) -> "Split":
        both = {name: np.concatenate([rows, self.validation[name]]) for name, rows in self.train.items()}
        return replace(self, train=both, validation={})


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


def split_index(index: Index, config: DataConfig, seed: int) -> Split:
    sources = source_domains(index, config)
    if not sources:
        raise UserError(f"with {listed(config.targets)} left out, no domain is left to train on. Set data.target=null.")

    train: dict[str, Ints] = {}
    validation: dict[str, Ints] = {}
    test: dict[str, Ints] = {}
    official: list[str] = []
    is_held = np.zeros(len(index.files), bool)  # a target has none that are held out, and is measured whole
    if is_stratified := config.split == "stratified":
        in_sources = np.flatnonzero(np.isin(index.domain, [index.domains.index(name) for name in sources]))
        is_held[in_sources] = hold_out_stratified(index, in_sources, config.holdout, seed)
    for number, name in enumerate(index.domains):
        rows = np.flatnonzero(index.domain == number)
        own = _own_split(index.part[rows], name in config.targets) if config.split == "official" else None
        by_class = (np.flatnonzero(is_held[rows]), np.flatnonzero(~is_held[rows])) if is_stratified else None
        held, rest = own or by_class or hold_out(len(rows), seed, number, config.holdout)
        if own:
            official.append(name)
        if own and name in sources and (unassigned := np.count_nonzero(index.part[rows] == 0)):
            log.warning("%s images of %s are in no part, and are left out", f"{unassigned:,}", name)
        if name in config.targets and len(rest):
            test[name] = rows[rest]
        elif name in sources and len(held):
            train[name], validation[name] = rows[rest], rows[held]
        elif name in (*sources, *config.targets):
            raise _too_small(name, len(rows), config)

    # The sources alone decide the classes: one that only the target has would change the model's shape.
    known = np.unique(index.label[np.concatenate([*train.values(), *validation.values()])])
    if len(known) < 2:
        raise UserError(
            f"the source domains have one class, '{index.classes[known[0]]}', and a classifier needs two. "
            f"Is {index.root} the folder that holds the domains or the classes?"
        )
    renumbered = np.full(len(index.classes), UNSEEN, np.int64)
    renumbered[known] = np.arange(len(known))
    if unseen := [index.classes[number] for number in np.flatnonzero(renumbered == UNSEEN)]:
        log.warning("only the target has the classes %s: their images count as errors", listed(unseen))
    classes = [index.classes[number] for number in known]
    return Split(classes, renumbered[index.label], train, validation, test, official)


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
    if split.official:
        log.info("split by the data's own parts: %s", listed(split.official))
    if others := [name for name in (*split.train, *split.target) if name not in split.official]:
        log.info("no official split in %s, so images are held out at random, as in DomainBed", listed(others))
