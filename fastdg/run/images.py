"""Which images a run saw, and whether a folder still holds those.

Each file has two digests. The first release stored only that of the length and the last bytes, which uncompressed
images can share. Later runs store that of the whole content too, and two runs are compared by what both have.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fastdg.common.errors import listed
from fastdg.config.schema import DataConfig
from fastdg.data.index import Index
from fastdg.run import Run, upgrade
from fastdg.run.upgrade import first_release

log = logging.getLogger(__name__)

Digests = Mapping[str, Any]  # "domain/class": [the number of images, a digest of them]
Stored = Mapping[str, Any]  # a result, a model's origin, or a checkpoint's values

FINGERPRINTS = {"data_fingerprint": "images", "content_fingerprint": "contents"}  # and the checkpoint's field for each


class Images:
    def __init__(self, index: Index, config: DataConfig) -> None:
        self.index, with_groups = index, config.split == "stratified" or bool(config.copies)
        self.digests: dict[str, Digests] = {
            "images": index.digests("digest", with_parts=config.split == "official"),
            "contents": index.digests("content", config.split == "official", with_groups),
        }
        self.fingerprints = {name: _fingerprint(self.digests[field]) for name, field in FINGERPRINTS.items()}

    def match(self, stored: Stored) -> bool:
        return bool(stored.get("data_fingerprint")) and saw_the_same([stored, self.fingerprints])

    def changes_since(self, checkpoint: Stored) -> str:
        field = "contents" if checkpoint["contents"] else "images"
        old, new, changes = checkpoint[field], self.digests[field], []
        for name in sorted({*old, *new}):
            (before, digest_before), (now, digest_now) = (side.get(name, (0, "")) for side in (old, new))
            if before != now:
                changes.append(f"{name} had {before:,} images and has {now:,}")
            elif digest_before != digest_now:
                changes.append(f"{name} has {'come or gone' if name.endswith('/') else 'other images'}")
        return listed(changes, "; ")


def saw_the_same(runs: Iterable[Stored]) -> bool:
    runs = list(runs)
    return all(len({run.get(name) for run in runs} - {None}) < 2 for name in FINGERPRINTS)


def with_lost_files(index: Index, folder: Path) -> Index:
    """Each file that went bad during the run gets back the place that it had in the index."""
    lost = {file: upgrade.place(line["place"]) for file, line in Run(folder).skipped.items() if "place" in line}
    return index.with_places(lost)


def as_the_run_had_it(index: Index, config: DataConfig, folder: Path, stored: Stored) -> Index | None:
    """The index with its lost files, or None if these are other images."""
    images = Images(with_lost_files(index, folder), config)
    if not images.match(stored):
        return None
    first_release.warn_if_unsure(images.index, stored)
    if change := first_release.misreading(images.index, stored):
        log.warning("%s: %s. Its figures may differ now", folder, change)
    return images.index


def _fingerprint(images: Digests) -> str:
    return hashlib.sha256(json.dumps(images, sort_keys=True).encode()).hexdigest()[:16]
