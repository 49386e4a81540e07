"""Builds the index: lists the data, matches its names, puts it in order and reads what is new of its headers."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastdg.config.schema import DataConfig
from fastdg.data.files import Files
from fastdg.data.header_cache import cached_headers
from fastdg.data.headers import NO_STAMP, stamp_files
from fastdg.data.index import Index, Ints
from fastdg.data.layouts import list_images
from fastdg.data.layouts.listing import Listing, Part
from fastdg.data.names import merge_spellings, renamed
from fastdg.errors import MOST_NAMED, UserError, suggest
from fastdg.paths import user_path

Piece = tuple[str, Part, list[str]]  # the class as this domain spells it, the part, and the paths


def build_index(root: str | Path, config: DataConfig | None = None) -> Index:
    """Unreadable files are in `skipped`. What should stop a run is left to `fastdg.data.vetting`."""
    config = config or DataConfig()
    listing = list_images(user_path(root).absolute(), config)
    domains, pieces = _match_names(listing, config)
    classes = sorted({name for _, name in pieces})
    numbers = {name: number for number, name in enumerate(classes)}
    runs, parts = sorted(pieces), []

    def blocks() -> Iterator[bytes]:
        for run in runs:
            paths, their_parts = _in_order(pieces.pop(run))
            parts.append(np.array(their_parts, np.uint8))
            yield Files.block(paths)

    files = Files(blocks())
    lengths = list(map(len, parts))
    domain = np.repeat(np.array([domains.index(name) for name, _ in runs], np.int32), lengths)
    label = np.repeat(np.array([numbers[name] for _, name in runs], np.int32), lengths)
    stamps = stamp_files(listing.root, files)
    _refuse_conflicts(listing, files, stamps)
    plain, whole = config.pixels == "plain", len({name for name, _ in runs}) == len(domains)
    headers, problems = cached_headers(listing.root, files, stamps, plain, whole)

    for row in sorted(problems)[:MOST_NAMED]:
        problems[row] += listing.where(files[row])
    rows = files, domain, label, np.concatenate(parts), headers
    return Index(listing.root, listing.layout, plain, domains, classes, *rows, [], listing.ignored).without(problems)


def _match_names(listing: Listing, config: DataConfig) -> tuple[list[str], dict[tuple[str, str], list[Piece]]]:
    """Every domain, and the pieces of each class in the domains that are in use. Empties the listing."""
    sizes: dict[str, int] = defaultdict(int)
    for (name, _, _), paths in sorted(listing.groups.items()):
        sizes[name] += len(paths)
    domain_of = merge_spellings(sorted(sizes, key=lambda name: -sizes[name]), "domain")
    domains = sorted(set(domain_of.values()))
    used = _domains_in_use(domains, config, f"{listing.root} (data.layout={listing.layout})")

    keys = [key for key in listing.groups if domain_of[key[0]] in used]
    # The spelling decides a class's position, so it is never the target's if a source has the class.
    keys.sort(key=lambda key: (domain_of[key[0]] in config.targets, -len(listing.groups[key]), key))
    new_name = renamed((name for _, name, _ in keys), config.rename or {})
    class_of = merge_spellings(new_name.values(), "class")
    pieces: dict[tuple[str, str], list[Piece]] = defaultdict(list)
    for domain, name, part in keys:
        pieces[domain_of[domain], class_of[new_name[name]]].append((name, part, listing.groups[domain, name, part]))
    listing.groups.clear()
    return domains, pieces


def _domains_in_use(domains: list[str], config: DataConfig, where: str) -> set[str]:
    for key, names in (("data.target", config.targets), ("data.sources", config.sources or [])):
        for name in names:
            if name not in domains:
                raise UserError(f"unknown {key} '{name}' in {where}. {suggest(name, [*domains, 'null'])}")
    return {*(config.sources or domains), *config.targets}


def _in_order(pieces: list[Piece]) -> tuple[list[str], list[int]]:
    """By the folder below the class's, and then by name. A path that is listed twice counts once, in both parts."""
    part_of: dict[str, int] = {}
    keyed: list[tuple[str, str, str]] = []
    for name, part, paths in pieces:
        below: dict[str, str] = {}
        for path in paths:
            if path not in part_of:
                folder, _, file = path.rpartition("/")
                if folder not in below:
                    below[folder] = f"/{folder}/".partition(f"/{name}/")[2].rstrip("/")
                keyed.append((below[folder], file, path))
            part_of[path] = part_of.get(path, 0) | part._value_
    ordered = [path for _, _, path in sorted(keyed)]
    return ordered, [part_of[path] for path in ordered]


def _refuse_conflicts(listing: Listing, files: Files, stamps: Ints) -> None:
    """One path has one stamp, and within a class it has been kept only once."""
    if not listing.sources:
        return
    ordered = np.sort(stamps[stamps != NO_STAMP])
    for stamp in ordered[1:][ordered[1:] == ordered[:-1]]:
        first, second = (files[row] for row in np.flatnonzero(stamps == stamp)[:2])
        if first == second:
            raise UserError(f"{first} is listed with two labels or two domains{listing.where(first)}. Keep one.")
