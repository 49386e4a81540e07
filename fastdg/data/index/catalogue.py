"""The catalogue is the index before any file has been opened: the files in order, with their names matched."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastdg.common.errors import UserError, suggest
from fastdg.config.schema import DataConfig
from fastdg.data.index import NO_GROUP, Index, Ints
from fastdg.data.index.files import Files
from fastdg.data.index.headers import as_number
from fastdg.data.index.names import class_names, domain_names
from fastdg.data.label_sets import joined, members
from fastdg.data.layouts.listing import Listing, common_folder
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.wilds import TEST, WILDS

Piece = tuple[str, SplitPart, list[str]]  # the class as this domain spells it, the part, and the paths


def make_catalogue(listing: Listing) -> Index:
    """Empties the listing of its paths, to free their memory."""
    domains, pieces = _match_names(listing, listing.config)
    classes, keys, parts = sorted({name for _, name in pieces}), sorted(pieces), []

    def ordered() -> Iterator[str]:
        for key in keys:
            paths, their_parts = _in_order(pieces.pop(key))
            parts.append(np.array(their_parts, np.uint8))
            yield from paths

    def numbered(names: list[str], side: int) -> Ints:
        numbers = {name: number for number, name in enumerate(names)}
        return np.repeat(np.array([numbers[key[side]] for key in keys], np.int32), list(map(len, parts)))

    files = Files.of(ordered())
    return Index(
        root=listing.root,
        layout=listing.layout,
        annotations=list(map(str, listing.annotations)),
        ignored=listing.ignored,
        doubts=listing.doubts,
        domains=domains,
        classes=classes,
        files=files,
        domain=numbered(domains, 0),
        label=numbered(classes, 1),
        part=np.concatenate(parts),
        group=_groups(files, listing, listing.config.group_pattern),
        region=np.array([listing.region_of[path] for path in files]) if listing.region_of else None,
    )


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
        listing.warn(f"{len(alone):,} images are in no group, such as {files[alone[0]]}")
    return groups


def _match_names(listing: Listing, config: DataConfig) -> tuple[list[str], dict[tuple[str, str], list[Piece]]]:
    """Every domain, and the pieces of each class in the domains that are in use."""
    domain_of = domain_names(listing)
    domains = sorted(set(domain_of.values()))
    used = domains_in_use(domains, config, listing.root, listing.layout)
    keys = [key for key in listing.paths if domain_of.get(key[0]) in used]
    # The spelling decides a class's position, so it is never the target's if a source has the class.
    keys.sort(key=lambda key: (domain_of[key[0]] in config.targets, -len(listing.paths[key]), key))
    classes_in = {label: members(label) if config.multilabel else [label] for _, label, _ in keys}
    class_of = class_names(listing, [name for names in classes_in.values() for name in names])
    pieces: dict[tuple[str, str], list[Piece]] = defaultdict(list)
    for domain, label, part in keys:
        names = [class_of[name] for name in classes_in[label] if name in class_of]
        if names or not classes_in[label]:
            matched = joined(names) if config.multilabel else names[0]
            pieces[domain_of[domain], matched].append((label, part, listing.paths[domain, label, part]))
    if not pieces:
        raise UserError(f"data.rename leaves out every class of {listing.root}.")
    listing.paths.clear()
    domains = sorted(set(domains) - (used - {domain for domain, _ in pieces}))  # data.rename may have emptied some
    domains_in_use(domains, config, listing.root, listing.layout)
    return domains, pieces


def domains_in_use(domains: list[str], config: DataConfig, root: Path, layout: str) -> set[str]:
    targets = [*domains, TEST] if layout in WILDS else domains
    for key, names, known in (("data.target", config.targets, targets), ("data.sources", config.sources, domains)):
        for name in names or ():
            if name not in known:
                hint = suggest(name, [*known, "null"])
                raise UserError(f"unknown {key} '{name}' in {root} (data.layout={layout}). {hint}")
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
