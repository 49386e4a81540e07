"""Which images are copies of one another: byte for byte, or with data.copies=near, as pictures."""

import hashlib
from contextlib import suppress

import numpy as np

from fastdg.data.copies.search import near_pairs
from fastdg.data.copies.signatures import LENGTH, SIDE, Signatures, signatures_for
from fastdg.data.depth import STRETCHED
from fastdg.data.images import Unreadable, open_rgb
from fastdg.data.index import NO_GROUP, Index, Ints, Mask
from fastdg.data.index.storage import WORTH_CACHING, cache_path, load_arrays, look_up, remember, save_arrays
from fastdg.data.index.workers import in_chunks


def copy_sets(index: Index, rows: Ints, kind: str | None) -> Ints:
    """A number for each of `rows`, which it shares with its copies, and with theirs. `kind` is data.copies."""
    if kind == "ignore":
        return np.arange(len(rows))
    distinct, which = distinct_rows(index, rows)
    numbers: Ints = _components(len(distinct), _pairs(index, distinct))[which] if kind == "near" else which
    return numbers


def has_copy_among(index: Index, rows: Ints, others: Ints, kind: str | None) -> Mask:
    if kind == "ignore" or not len(others):
        return np.zeros(len(rows), bool)
    contents, (distinct, which) = index.headers["content"], distinct_rows(index, rows)
    has_copy = is_among(contents[distinct], contents[others])
    if kind == "near":
        has_copy[_pairs(index, distinct, distinct_rows(index, others)[0])[:, 0]] = True
    found: Mask = has_copy[which]
    return found


def units_of(copies: Ints, groups: Ints) -> Ints:
    """A number for each image, which it shares with its copies, with its group, and with all that those lead to."""
    images = np.arange(len(copies))
    first_of_group = np.where(groups == NO_GROUP, images, first_with(groups))
    ends = np.concatenate([images, images]), np.concatenate([first_with(copies), first_of_group])
    return _components(len(images), np.stack(ends, axis=1))


def distinct_rows(index: Index, rows: Ints) -> tuple[Ints, Ints]:
    """One row for each content, in the order of their hashes, and the place of each of `rows` among those."""
    _, first, which = np.unique(index.headers["content"][rows], return_index=True, return_inverse=True)
    return rows[first], which


def first_with(values: Ints) -> Ints:
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    return first[which]


def is_among(values: Ints, others: Ints) -> Mask:
    """As `np.isin`, for which hashes are a slow case."""
    if not len(ordered := np.sort(others)):
        return np.zeros(len(values), bool)
    found: Mask = ordered[ordered.searchsorted(values).clip(max=len(ordered) - 1)] == values
    return found


def in_groups_of(index: Index, rows: Ints, others: Ints) -> Mask:
    is_grouped: Mask = index.group[rows] != NO_GROUP
    return is_grouped & is_among(index.group[rows], index.group[others]) if is_grouped.any() else is_grouped


def signatures_of(index: Index, rows: Ints) -> Signatures:
    """`rows` are distinct. Each file is decoded once, at a reduced size, and is then known by its content."""
    path, contents = cache_path("signatures", index.root, index.reading), index.headers["content"][rows]
    signatures, unknown = look_up(path, contents, (np.int8, LENGTH))
    unknown = unknown[rows[unknown].argsort()]  # the files of one folder lie together on a disk

    def decode(part: slice) -> Signatures:
        pictures = np.zeros((len(unknown[part]), SIDE, SIDE, 3), np.uint8)
        for place, row in enumerate(rows[unknown[part]].tolist()):
            with suppress(Unreadable):  # the loader will say so
                pictures[place] = np.asarray(open_rgb(index.path(row), index.reading, STRETCHED, SIDE))
        return signatures_for(pictures)

    if len(unknown):
        signatures[unknown] = np.concatenate(list(in_chunks("decoding to find copies", len(unknown), 100, decode)))
    if index.pixels(rows[unknown]).sum() >= WORTH_CACHING * SIDE**2:
        remember(path, contents, signatures, keep_others=True)
    return signatures


def _pairs(index: Index, rows: Ints, others: Ints | None = None) -> Ints:
    """As `near_pairs`, and kept for the next start."""
    contents, labels = index.headers["content"], index.label[rows]
    asked = [contents[rows], labels, *([] if others is None else [contents[others]])]
    digests = [hashlib.sha256(each.tobytes()).hexdigest() for each in asked]
    if stored := load_arrays(path := cache_path("copies", index.root, [index.reading, digests])):
        return stored["pairs"]
    pairs = near_pairs(signatures_of(index, rows), labels, None if others is None else signatures_of(index, others))
    if len(rows) >= WORTH_CACHING:
        save_arrays(path, pairs=pairs)
    return pairs


def _components(count: int, pairs: Ints) -> Ints:
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    numbers: Ints = connected_components(links, directed=False)[1]
    return numbers
