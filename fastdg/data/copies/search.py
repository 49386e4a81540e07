"""Finds the near-copies among any number of signatures, in time that grows as n log n.

No one distance would do, since two handwritten ones are closer than two frames of a video. So a pair counts only if
it is far closer than each of the two is to the pictures that merely look like it.
"""

from collections.abc import Iterator

import numpy as np

from fastdg.data.copies.signatures import Signatures, Vectors, as_vectors, distances, likeness
from fastdg.data.index import Ints, Mask
from fastdg.data.index.workers import in_chunks

TREES, LEAF = 6, 512
STEADY = 24  # the lowest frequencies, by which a tree divides. A crop changes them least
LEAST_SIMILAR = 0.65  # the cosine of a pair that is worth aligning
SAMPLE = 2048  # pictures, among which the look-alikes are found
FEW = 5  # of them give a scale, since any one may be odd
FARTHEST, TIGHTEST = 0.35, 0.12  # of the look-alikes' distance, for a picture with no look-alikes and for one with many
SAME_SCENE = 0.25  # how far its frames may lie apart, if other classes are as far as unrelated photos are
AT_ONCE = 4096


def near_pairs(known: Signatures, labels: Ints, others: Signatures | None = None) -> Ints:
    """[pairs, 2]: enough pairs of `known` to connect each set of near-copies. The first of `known` set the scale.

    `labels` are the classes of `known`. With `others`, each pair is a row of `known` and a row of `others` instead.
    """
    signatures = known if others is None else np.concatenate([known, others])
    is_other = None if others is None else np.arange(len(signatures)) >= len(known)
    usable = np.flatnonzero(signatures.any(axis=1))
    sample = usable[usable < len(known)][:SAMPLE]
    if len(usable) < 2 or not len(sample):
        return np.zeros((0, 2), np.int64)
    vectors = as_vectors(signatures)

    def in_tree(part: slice) -> Ints:
        return _candidates(vectors, usable, is_other, np.random.default_rng(part.start))

    # A tree stands for a share of the files in the progress that is shown.
    found = in_chunks("looking for near-copies", len(usable), -(-len(usable) // TREES), in_tree)
    pairs = np.stack(np.divmod(np.unique(np.concatenate(list(found))), len(vectors)), axis=1)
    apart = np.concatenate([np.zeros(0), *(distances(*vectors[some.T]) for some in _in_lots(pairs))])
    pairs, apart = pairs[apart < FARTHEST], apart[apart < FARTHEST]
    reach, in_a_scene = np.zeros(len(vectors)), np.full(len(vectors), np.inf)  # `others` have no labels
    for rows in _in_lots(np.unique(pairs)):
        reach[rows] = _reach(vectors, rows, sample)
        if len(own := rows[rows < len(known)]):
            in_a_scene[own] = _reach_in_a_scene(vectors, own, sample, labels)
    is_near = apart <= np.maximum(reach[pairs].min(axis=1), in_a_scene[pairs].min(axis=1))
    near: Ints = pairs[is_near] - [0, 0 if others is None else len(known)]
    return near


def _candidates(vectors: Vectors, rows: Ints, is_other: Mask | None, rng: np.random.Generator) -> Ints:
    """Each row's likest before it and after it in its leaf, as one number for the pair. A chain of those is enough."""
    pairs = []
    later = np.triu(np.ones((LEAF, LEAF), np.float32), 1)
    for leaf in _leaves(np.ascontiguousarray(vectors[:, :STEADY]), rows, rng):
        first = second = rng.permutation(leaf)
        if is_other is not None:
            first, second = leaf[~is_other[leaf]], leaf[is_other[leaf]]
        cosines = likeness(vectors[first], vectors[second])
        if is_other is None:
            cosines *= later[: len(leaf), : len(leaf)]
        if cosines.size:
            left = np.concatenate([np.arange(len(first)), cosines.argmax(axis=0)])
            right = np.concatenate([cosines.argmax(axis=1), np.arange(len(second))])
            ends = np.sort([first[left], second[right]], axis=0)[:, cosines[left, right] > LEAST_SIMILAR]
            pairs.append(ends[0] * len(vectors) + ends[1])
    return np.concatenate([np.zeros(0, np.int64), *pairs])


def _leaves(vectors: Vectors, rows: Ints, rng: np.random.Generator) -> Iterator[Ints]:
    """Of a random projection tree (Dasgupta and Freund, 2008)."""
    if len(rows) <= LEAF:
        yield rows
        return
    ends = vectors[rng.choice(rows, 2, replace=False)]
    order = (vectors[rows] @ (ends[0] - ends[1])).argpartition(len(rows) // 2)
    for half in np.array_split(rows[order], 2):
        yield from _leaves(vectors, half, rng)


def _reach(vectors: Vectors, rows: Ints, sample: Ints) -> Vectors:
    """How far from each of these its copies may lie."""
    unlikeness = -likeness(vectors[rows], vectors[sample])
    usual = np.median(_apart(vectors, rows, sample, unlikeness, max(2 * FEW, len(sample) // 100)), axis=0)
    reach: Vectors = usual * (FARTHEST * usual).clip(TIGHTEST, FARTHEST)
    return reach


def _reach_in_a_scene(vectors: Vectors, rows: Ints, sample: Ints, labels: Ints) -> Vectors:
    """The frames of a long, still scene are their own look-alikes. What marks them is that other classes are far, and
    much of their own class too. That is not so for a digit, or for a fixed camera that shows every class.
    """
    is_own, unlikeness = labels[rows, None] == labels[sample], -likeness(vectors[rows], vectors[sample])
    other_classes = np.median(_apart(vectors, rows, sample, np.where(is_own, np.inf, unlikeness), FEW), axis=0)
    # A third of the way through its own class, from the least alike, so that two scenes in a class are enough.
    ordered = np.where(is_own, unlikeness, -np.inf).argsort(axis=1)
    own_class = distances(vectors[rows], vectors[sample[ordered[np.arange(len(rows)), -1 - is_own.sum(axis=1) // 3]]])
    reach: Vectors = SAME_SCENE * np.minimum(other_classes, own_class).clip(max=1) ** 4
    return reach


def _apart(vectors: Vectors, rows: Ints, sample: Ints, order: Vectors, count: int) -> Vectors:
    """[FEW, rows]: the distances of the last few among the first `count` of the sample, in that order."""
    first = np.argpartition(order, min(count, len(sample)) - 1, axis=1)[:, :count]
    first = np.take_along_axis(first, np.take_along_axis(order, first, axis=1).argsort(axis=1), axis=1)
    return np.stack([distances(vectors[rows], vectors[sample[each]]) for each in first.T[-FEW:]])


def _in_lots(rows: Ints) -> Iterator[Ints]:
    return (rows[start : start + AT_ONCE] for start in range(0, len(rows), AT_ONCE))
