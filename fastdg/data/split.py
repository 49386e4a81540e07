"""Leave one domain out, with DomainBed's split of each domain, file for file."""

import hashlib
import logging
from dataclasses import dataclass

import numpy as np

from fastdg.data.index import Index, Ints
from fastdg.errors import UserError, suggest

log = logging.getLogger(__name__)

UNSEEN = -1  # the label of a class that no source has: no prediction matches it


@dataclass(frozen=True)
class Split:
    """Rows of the index. Nothing but `target` and its labels depends on what the target domain holds."""

    classes: list[str]
    label: Ints  # [N], numbered by `classes`
    train: dict[str, Ints]  # by source domain
    validation: dict[str, Ints]
    target: dict[str, Ints]  # empty when no domain is left out


def hold_out(count: int, seed: int, domain_number: int, fraction: float) -> tuple[Ints, Ints]:
    """The held-out positions and the others."""
    digest = hashlib.md5(f"({seed}, {domain_number})".encode(), usedforsecurity=False).hexdigest()
    order = np.arange(count, dtype=np.int64)
    np.random.RandomState(int(digest, 16) % 2**31).shuffle(order)
    held = int(count * fraction)
    return order[:held], order[held:]


def split_index(index: Index, target: str | None, seed: int, holdout: float) -> Split:
    if target is not None and target not in index.domains:
        raise UserError(f"unknown data.target '{target}' in {index.root}. {suggest(target, [*index.domains, 'null'])}")
    if index.domains == [target]:
        raise UserError(f"'{target}' is the only domain, so leaving it out leaves nothing. Set data.target=null.")

    train, validation, test = {}, {}, {}
    for number, name in enumerate(index.domains):
        rows = np.flatnonzero(index.domain == number)
        held, rest = hold_out(len(rows), seed, number, holdout)
        if name == target:
            test[name] = rows[rest]
        elif len(held) == 0:
            raise UserError(
                f"domain '{name}' has too few images ({len(rows)}) for data.holdout={holdout} to keep one for "
                "validation. Add images or raise data.holdout."
            )
        else:
            train[name], validation[name] = rows[rest], rows[held]

    # The sources alone decide the classes: one that only the target has would change the model's shape.
    known = np.unique(index.label[np.concatenate([*train.values(), *validation.values()])])
    if len(known) < 2:
        raise UserError(
            f"the source domains have one class, '{index.classes[known[0]]}', and a classifier needs two. "
            f"Is {index.root} the folder that holds the domains?"
        )
    renumbered = np.full(len(index.classes), UNSEEN, np.int64)
    renumbered[known] = np.arange(len(known))
    if unseen := [index.classes[number] for number in np.flatnonzero(renumbered == UNSEEN)]:
        log.warning("only the target has the classes %s: their images count as errors", ", ".join(unseen))
    return Split([index.classes[number] for number in known], renumbered[index.label], train, validation, test)
