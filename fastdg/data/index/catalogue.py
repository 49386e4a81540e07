"""The data's files in the index's order, with their names matched, before any has been opened."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastdg.common.errors import UserError, suggest
from fastdg.config.schema import DataConfig
from fastdg.data.index import NO_GROUP, Ints, Names
from fastdg.data.index.files import Files
from fastdg.data.index.headers import as_number
from fastdg.data.index.names import doubts_of_case, merge_spellings, renamed
from fastdg.data.index.small_domains import after_pooling
from fastdg.data.label_sets import joined, members
from fastdg.data.layouts import list_images
from fastdg.data.layouts.listing import Listing, common_folder
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.wilds import TEST, WILDS

log = logging.getLogger(__name__)

Piece = tuple[str, SplitPart, list[str]]  # the class as this domain spells it, the part, and the paths


@dataclass(frozen=True)
class Catalogue:
    listing: Listing  # without its paths
    domains: list[str]
    classes: list[str]
    files: Files
    domain: Ints
    label: Ints
    part: Ints
    group: Ints
    region: Names | None = None


def make_catalogue(root: Path, config: DataConfig) -> Catalogue:
    listing = list_images(root, config)
    domains, pieces = _match_names(listing, config)
    classes = sorted({name for _, name in pieces})
    keys = sorted(pieces)
    parts = []

    def blocks() -> Iterator[bytes]:
        for key in keys:
            paths, their_parts = _in_order(pieces.pop(key))
            parts.append(np.array(their_parts, np.uint8))
            yield Files.block(paths)

    def numbered(names: list[str], side: int) -> Ints:
        numbers = {name: number for number, name in enumerate(names)}
        return np.repeat(np.array([numbers[key[side]] for key in keys], np.int32), list(map(len, parts)))

    files = Files(blocks())
    domain, label = numbered(domains, 0), numbered(classes, 1)
    group = _groups(files, listing, config.group_pattern)
    region = np.array([listing.region_of[path] for path in files]) if listing.region_of else None
    listing.region_of.clear()
    return Catalogue(listing, domains, classes, files, domain, label, np.concatenate(parts), group, region)


def _groups(files: Files, listing: Listing, pattern: str | None) -> Ints:
    """By hashes, and not by counting, so that the sources' numbers do not depend on the target's groups."""
    if not (pattern or listing.group_of):
        return np.broadcast_to(np.int64(NO_GROUP), len(files))  # it takes no memory

    def number(path: str) -> int:
        name = listing.group_of.get(path)
        if pattern and (match := re.search(pattern, path)):
            name = "/".join(match.groups("")) or match[0]
        return as_number(hashlib.sha256(ascii(name).encode()).digest()) if name else NO_GROUP

    groups = np.fromiter(map(number, files), np.int64, len(files))
    alone = np.flatnonzero(groups == NO_GROUP)
    if pattern and len(alone) == len(files):
        raise UserError(f"data.group_pattern={pattern} matches none of the images' paths, such as {files[0]}.")
    if len(alone):
        log.warning("%s images are in no group, such as %s", f"{len(alone):,}", files[alone[0]])
    listing.group_of.clear()
    return groups


def _match_names(listing: Listing, config: DataConfig) -> tuple[list[str], dict[tuple[str, str], list[Piece]]]:
    """Every domain, and the pieces of each class in the domains that are in use. Empties the listing."""
    sizes: dict[str, int] = defaultdict(int)
    for (name, _, _), paths in sorted(listing.paths.items()):
        sizes[name] += len(paths)
    spelling_of = merge_spellings(sorted(sizes, key=lambda name: -sizes[name]), "domain")
    merged_sizes: Counter[str] = Counter()
    for name, size in sizes.items():
        merged_sizes[spelling_of[name]] += size
    pooled = after_pooling(merged_sizes, config)
    domain_of = {name: pooled[spelling] for name, spelling in spelling_of.items() if spelling in pooled}
    domains = sorted(set(domain_of.values()))
    used = domains_in_use(domains, config, listing)

    keys = [key for key in listing.paths if domain_of.get(key[0]) in used]
    # The spelling decides a class's position, so it is never the target's if a source has the class.
    keys.sort(key=lambda key: (domain_of[key[0]] in config.targets, -len(listing.paths[key]), key))
    classes_in = {label: members(label) if config.multilabel else [label] for _, label, _ in keys}
    new_name = renamed((name for names in classes_in.values() for name in names), config.rename or {})
    class_of = merge_spellings(new_name.values(), "class")
    listing.doubts += doubts_of_case(new_name)
    pieces: dict[tuple[str, str], list[Piece]] = defaultdict(list)
    for domain, label, part in keys:
        names = [class_of[new_name[name]] for name in classes_in[label] if name in new_name]
        if classes_in[label] and not names:
            continue
        matched = joined(names) if config.multilabel else names[0]
        pieces[domain_of[domain], matched].append((label, part, listing.paths[domain, label, part]))
    if not pieces:
        raise UserError(f"data.rename leaves out every class of {listing.root}.")
    listing.paths.clear()
    if emptied := used.intersection(domains) - {domain for domain, _ in pieces}:  # by data.rename
        domains = [domain for domain in domains if domain not in emptied]
        domains_in_use(domains, config, listing)
    return domains, pieces


def domains_in_use(domains: list[str], config: DataConfig, listing: Listing) -> set[str]:
    targets = [*domains, TEST] if listing.layout in WILDS else domains
    for key, names, known in (("data.target", config.targets, targets), ("data.sources", config.sources, domains)):
        for name in names or ():
            if name not in known:
                where = f"{listing.root} (data.layout={listing.layout})"
                raise UserError(f"unknown {key} '{name}' in {where}. {suggest(name, [*known, 'null'])}")
    return {*(config.sources or domains), *config.targets}


def _in_order(pieces: list[Piece]) -> tuple[list[str], list[int]]:
    """By the folder below the class's, and then by name. A path that is listed twice counts once, in both parts."""
    part_of: dict[str, int] = {}
    for _, part, paths in pieces:
        again = {path: part_of[path] | part.value for path in part_of.keys() & paths}
        part_of |= dict.fromkeys(paths, part.value) | again
    ordered = sorted(part_of)
    if common_folder(ordered) is None:
        keys = {}
        for name, _, paths in pieces:
            for path in paths:
                folder, _, file = path.rpartition("/")
                keys[path] = f"/{folder}/".partition(f"/{name}/")[2].rstrip("/"), file
        ordered.sort(key=keys.__getitem__)
    return ordered, list(map(part_of.__getitem__, ordered))
