"""A validation split that has each class in proportion, and keeps copies and groups on one side."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastdg.common.errors import UserError, suggest
from fastdg.data.index import NO_GROUP, Index, Ints


def strata_of(index: Index, rows: Ints) -> Ints:
    """A number for each class of each domain."""
    classes = index.rarest_class(rows)
    return index.domain[rows] * np.int64(classes.max(initial=0) + 1) + classes


def hold_out_in_turn(index: Index, rows: Ints, fraction: float, seed: int, added: Sequence[str]) -> NDArray[np.bool_]:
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
    unit = _units(index.headers["content"][rows], index.group[rows])
    is_held[oldest_first] = is_held[oldest_first][_first_with(unit[oldest_first])]
    return is_held


def hold_out_stratified(index: Index, rows: Ints, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Which of `rows` to hold out. They are the rows of all the sources, since a patient may be in two of them.

    A stratum is one class of one domain. A unit is a set of images that must stay together.
    """
    _, stratum = np.unique(strata_of(index, rows), return_inverse=True)
    unit = _units(index.headers["content"][rows], index.group[rows])
    strata_by_unit = stratum[unit.argsort(kind="stable")].tolist()
    unit_sizes = np.bincount(unit)
    starts = [0, *unit_sizes.cumsum().tolist()]

    sizes = np.bincount(stratum).tolist()
    wanted = [max(1, round(size * fraction)) for size in sizes]
    held = [0] * len(sizes)
    is_held = np.zeros(len(unit_sizes), bool)

    def brings_closer(counts: Counter[int]) -> bool:
        """Each stratum weighs the same, so that a rare class is served as well as a common one."""
        gains = ((abs(wanted[s] - held[s]) - abs(wanted[s] - held[s] - n)) / wanted[s] for s, n in counts.items())
        return sum(gains) > 0

    def fills_a_gap(counts: Counter[int]) -> bool:
        return any(not held[s] for s in counts)

    shuffled = np.random.RandomState(seed).permutation(len(unit_sizes))
    smallest_first = shuffled[unit_sizes[shuffled].argsort(kind="stable")]
    for order, is_wanted in ((shuffled, brings_closer), (smallest_first, fills_a_gap)):
        if all(held):
            break
        for number in order[~is_held[order]].tolist():
            counts = Counter(strata_by_unit[starts[number] : starts[number + 1]])
            if is_wanted(counts) and all(held[s] + n < sizes[s] for s, n in counts.items()):  # some are left to train
                is_held[number] = True
                for s, n in counts.items():
                    held[s] += n
    held_rows: NDArray[np.bool_] = is_held[unit]
    return held_rows


def _units(contents: Ints, groups: Ints) -> Ints:
    """A number for each image, which it shares with its copies, with its group, and with all that those lead to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    images = np.arange(len(contents))
    first_copy = _first_with(contents)
    first_of_group = np.where(groups == NO_GROUP, images, _first_with(groups))
    ends = np.concatenate([images, images]), np.concatenate([first_copy, first_of_group])
    links = coo_array((np.ones(len(ends[0]), bool), ends), shape=(len(images), len(images)))
    units: Ints = connected_components(links, directed=False)[1]
    return units


def _first_with(values: Ints) -> Ints:
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    return first[which]
