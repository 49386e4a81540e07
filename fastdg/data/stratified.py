"""A validation split that has each class in proportion, and keeps copies and groups on one side."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fastdg.common.errors import UserError, suggest
from fastdg.data.copies import first_with, units_of
from fastdg.data.index import Index, Ints, Mask


def strata_of(index: Index, rows: Ints) -> Ints:
    """A number for each class of each domain."""
    classes = index.rarest_class(rows)
    return index.domain[rows] * np.int64(classes.max(initial=0) + 1) + classes


def hold_out_in_turn(index: Index, rows: Ints, fraction: float, seed: int, added: Sequence[str]) -> Mask:
    """Each added domain or class is split by itself, so the others keep the split that they had without it."""
    if not added:
        return hold_out_stratified(index, rows, fraction, seed)
    turn = np.zeros(len(rows), int)
    for number, name in enumerate(added, 1):
        if name not in (names := [*index.domains, *index.classes_of()]):
            raise UserError(f"data.added has '{name}', which is no domain or class. {suggest(name, names)}")
        has_class = np.array([name in index.classes_in(label) for label in index.classes])
        turn[np.equal(index.domains, name)[index.domain[rows]] | has_class[index.label[rows]]] = number
    is_held = np.zeros(len(rows), bool)
    for number in np.unique(turn):
        is_held[turn == number] = hold_out_stratified(index, rows[turn == number], fraction, seed)
    # An added image joins its copy or its group, on the side where that already is.
    oldest_first = turn.argsort(kind="stable")
    unit = units_of(index.headers["content"][rows], index.group[rows])
    is_held[oldest_first] = is_held[oldest_first][first_with(unit[oldest_first])]
    return is_held


def hold_out_stratified(index: Index, rows: Ints, fraction: float, seed: int) -> Mask:
    """Which of `rows` to hold out. They are the rows of all the sources, since a patient may be in two of them."""
    unit = units_of(index.headers["content"][rows], index.group[rows])
    return _hold_out(index, rows, unit, np.random.RandomState(seed).permutation(unit.max(initial=-1) + 1), fraction)


def hold_out_by_content(index: Index, rows: Ints, unit: Ints, fraction: float, seed: int) -> Mask:
    """The same for any units. Each one's own content gives its turn, so an added image moves hardly any other."""
    is_used = np.bincount(unit) > 0
    unit = (is_used.cumsum() - 1)[unit]
    salt, factor = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    lots = np.full(is_used.sum(), np.iinfo(np.uint64).max)
    np.minimum.at(lots, unit, index.headers["content"][rows].astype(np.uint64))
    for _ in range(2):  # so that every bit of the seed reaches every bit of a lot
        lots = (lots ^ (lots >> np.uint64(32)) ^ salt) * (factor | np.uint64(1))
    return _hold_out(index, rows, unit, lots.argsort(kind="stable"), fraction)


def _hold_out(index: Index, rows: Ints, unit: Ints, shuffled: Ints, fraction: float) -> Mask:
    """A stratum is one class of one domain. A unit is a set of images that must stay together."""
    _, stratum = np.unique(strata_of(index, rows), return_inverse=True)
    strata_by_unit, unit_sizes = stratum[unit.argsort(kind="stable")], np.bincount(unit)
    starts = unit_sizes.cumsum() - unit_sizes
    sizes = np.bincount(stratum).tolist()
    wanted = [max(1, round(size * fraction)) for size in sizes]
    held = [0] * len(sizes)
    is_held = np.zeros(len(unit_sizes), bool)

    # Most units are single images, and only the first few of those in a stratum can ever be wanted.
    singles = np.flatnonzero(unit_sizes[shuffled] == 1)
    singles = singles[strata_by_unit[starts[shuffled[singles]]].argsort(kind="stable")]
    strata = strata_by_unit[starts[shuffled[singles]]]
    is_late = np.arange(len(singles)) - strata.searchsorted(strata) >= np.array(wanted, int)[strata]
    shuffled = np.delete(shuffled, singles[is_late])

    def brings_closer(counts: dict[int, int]) -> bool:
        """Each stratum weighs the same, so that a rare class is served as well as a common one."""
        gains = ((abs(wanted[s] - held[s]) - abs(wanted[s] - held[s] - n)) / wanted[s] for s, n in counts.items())
        return sum(gains) > 0

    def fills_a_gap(counts: dict[int, int]) -> bool:
        return any(not held[s] for s in counts)

    smallest_first = shuffled[unit_sizes[shuffled].argsort(kind="stable")]
    for order, is_wanted in ((shuffled, brings_closer), (smallest_first, fills_a_gap)):
        if all(held):
            break
        order = order[~is_held[order]]
        columns = order, starts[order], unit_sizes[order], strata_by_unit[starts[order]]
        for number, start, size, first in zip(*(column.tolist() for column in columns), strict=True):
            if size == 1 and is_wanted is brings_closer:  # the same as below, several times as fast
                is_held[number] = is_taken = held[first] < min(wanted[first], sizes[first] - 1)
                held[first] += is_taken
                continue
            counts = Counter(strata_by_unit[start : start + size].tolist())
            if is_wanted(counts) and all(held[s] + n < sizes[s] for s, n in counts.items()):  # some are left to train
                is_held[number] = True
                for s, n in counts.items():
                    held[s] += n
    held_rows: Mask = is_held[unit]
    return held_rows


def in_turns(index: Index, rows: Ints) -> Ints:
    """The classes of all the domains take turns. Their contents decide the order, so a sweep's runs agree."""
    contents, strata = index.headers["content"][rows], strata_of(index, rows)
    order = np.lexsort((contents, strata))
    turn = np.arange(len(rows)) - np.searchsorted(strata[order], strata[order])
    return rows.take(order[np.lexsort((contents[order], turn))])
