"""Builds the index: lists the data, and reads the headers of what is new or has changed."""

from pathlib import Path

import numpy as np

from fastdg.common.errors import MOST_NAMED, UserError
from fastdg.common.paths import user_path
from fastdg.config.schema import DataConfig
from fastdg.data.index import Index, Ints
from fastdg.data.index.caches import cached_headers, stamped_catalogue
from fastdg.data.index.catalogue import Catalogue
from fastdg.data.index.headers import NO_STAMP


def build_index(root: str | Path, config: DataConfig | None = None) -> Index:
    """Unreadable files are in `skipped`. What should stop a run is left to `fastdg.data.index.vetting`."""
    config = config or DataConfig()
    found, stamps = stamped_catalogue(user_path(root).absolute(), config)
    listing, files = found.listing, found.files
    plain = config.pixels == "plain"
    if listing.annotations:
        _refuse_conflicts(found, stamps)
    headers, problems = cached_headers(listing.root, files, stamps, plain, whole=config.sources is None)
    for row in sorted(problems)[:MOST_NAMED]:
        problems[row] += listing.where(files[row])
    index = Index(
        root=listing.root,
        layout=listing.layout,
        reading=config.pixels,
        pixel_range=config.pixel_range,
        domains=found.domains,
        classes=found.classes,
        files=files,
        domain=found.domain,
        label=found.label,
        part=found.part,
        group=found.group,
        headers=headers,
        skipped=[],
        ignored=listing.ignored,
        doubts=listing.doubts,
        multilabel=config.multilabel,
        region=found.region,
    )
    return index.without(problems)


def _refuse_conflicts(found: Catalogue, stamps: Ints) -> None:
    """Refuses a path that is listed under two classes or domains. Equal paths have equal stamps, which finds them."""
    ordered = np.sort(stamps[stamps != NO_STAMP])
    for stamp in ordered[1:][ordered[1:] == ordered[:-1]]:
        first, second = (found.files[row] for row in np.flatnonzero(stamps == stamp)[:2])
        if first == second:
            cure = "Keep one. If an image may have several labels, set data.multilabel=true"
            raise UserError(f"{first} is listed with two labels or two domains{found.listing.where(first)}. {cure}.")
