"""Builds the index: lists the data, and reads the headers of what is new or has changed.

Two caches lie outside the data, and losing one costs only time. The catalogue is kept until a folder, list or table
that it came from changes, and a header until its file's stamp does. A sweep's worker keeps the whole index likewise.
"""

import json
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdg.common.errors import MOST_NAMED, UserError
from fastdg.common.kept import kept
from fastdg.common.paths import user_path
from fastdg.config.schema import DataConfig
from fastdg.data.index import NO_GROUP, Index, Ints
from fastdg.data.index.catalogue import domains_in_use, make_catalogue
from fastdg.data.index.files import Files
from fastdg.data.index.headers import HEADER, NO_STAMP, read_headers, stamp_files
from fastdg.data.index.storage import WORTH_CACHING, cache_path, load_arrays, look_up, remember, save_arrays
from fastdg.data.layouts import list_images
from fastdg.data.layouts.listing import Note, lines_of, log_notes

READING_KEYS = ("layout", "columns", "parts", "legend", "encoding", "multilabel", "separator", "uncertain")
MATCHING_KEYS = ("group_pattern", "rename", "sources", "min_domain_size", "small_domains")
FACTS = ("layout", "domains", "classes", "ignored", "doubts", "annotations")  # of a catalogue, beside its arrays
SETTLED = 2 * 10**9  # nanoseconds. A later change might not move the times of something newer than this


class Found(NamedTuple):
    """An index, and all that tells whether it still holds."""

    images: Index
    files: Files  # with those that cannot be read
    stamps: Ints
    notes: list[Note]
    targets: list[str]
    times: dict[str, list[int]]  # of what it was listed from. Empty if one of those is too new to tell
    is_unpacked: bool = False  # then the files are fastdg's own


def build_index(root: str | Path, config: DataConfig | None = None) -> Index:
    """Unreadable files are in `skipped`. What should stop a run is left to `fastdg.data.index.vetting`."""
    root, config = user_path(root).absolute(), config or DataConfig()
    earlier: list[Found] = kept("index", [_keys(root, config), config.pixels], list)
    found = next((each for each in earlier if _fits(config, each.targets, each.notes)), None)
    if found and _is_unchanged(found):
        domains_in_use(found.images.domains, config, found.images.root, found.images.layout)
        log_notes(found.notes)
    else:
        earlier[:] = [] if found else earlier
        earlier.append(found := _read(root, config))
    return replace(found.images, pixel_range=config.pixel_range, integer_labels=config.integer_labels)


def _fits(config: DataConfig, targets: list[str], notes: list[Note]) -> bool:
    """Which spelling of a class is kept depends on the targets, and a merge always leaves a warning."""
    return targets == config.targets or all(level < logging.WARNING for level, _ in notes)


def _is_unchanged(found: Found) -> bool:
    if not found.times or found.times != _times(list(found.times)):
        return False
    if found.is_unpacked:
        return found.images.root.is_dir()  # the cache may have been deleted
    return np.array_equal(found.stamps, stamp_files(found.images.root, found.files))


def _read(root: Path, config: DataConfig) -> Found:
    plain = config.pixels == "plain"
    cache = cache_path("catalogue", root, plain)
    found = _cached_catalogue(cache, root, config) or _new_catalogue(cache, root, config)
    index, stamps = found.images, found.stamps

    cache = cache_path("headers", index.root, plain)
    headers, unknown = look_up(cache, stamps, HEADER)
    headers[unknown], problems = read_headers(index.root, index.files, unknown, plain)
    if len(unknown) > len(problems) and len(stamps) >= WORTH_CACHING:
        good = stamps != NO_STAMP
        good[list(problems)] = False
        remember(cache, stamps[good], headers[good], keep_others=config.sources is not None)
    for row in sorted(problems)[:MOST_NAMED]:
        problems[row] += lines_of(index.files[row], index.annotations, config)
    index = replace(index, headers=headers, reading=config.pixels, multilabel=config.multilabel)
    return found._replace(images=index.without(problems))


def _cached_catalogue(cache: Path, root: Path, config: DataConfig) -> Found | None:
    """If a file is missing it may have moved, so the data must be listed again."""
    if not (arrays := load_arrays(cache)):
        return None
    about = json.loads(arrays.pop("about").tobytes())
    fits = _fits(config, about["targets"], about["notes"])
    if not (fits and about["keys"] == _keys(root, config) and about["times"] == _times(list(about["times"]))):
        return None
    files = Files(arrays.pop("buffer"), arrays.pop("starts"))
    arrays["group"] = np.broadcast_to(arrays["group"], len(files))
    index = Index(root=Path(about["root"]), files=files, **about["facts"] | arrays)
    if NO_STAMP in (stamps := stamp_files(index.root, files)):
        return None
    domains_in_use(index.domains, config, index.root, index.layout)
    log_notes(about["notes"])
    return Found(index, files, stamps, about["notes"], about["targets"], about["times"])


def _new_catalogue(cache: Path, root: Path, config: DataConfig) -> Found:
    began, listing = time.time_ns(), list_images(root, config)
    try:
        index = make_catalogue(listing)
    except UserError as error:  # a target may be unknown only because the file that names it is not read
        raise UserError("\n".join([str(error), *listing.doubts[:MOST_NAMED]])) from None
    except UnicodeEncodeError as error:
        raise UserError(f"some paths of {root} cannot be written in {error.encoding}. Set PYTHONUTF8=1.") from None
    finally:
        log_notes(listing.notes)
    stamps = stamp_files(index.root, index.files)
    if listing.annotations:
        _refuse_conflicts(index, stamps, config)
    read = root, listing.legend, *listing.annotations, *listing.containers, *listing.watched
    times = _times([str(path) for path in read if path])
    if NO_STAMP in stamps or not all(stamp and stamp[-1] < began - SETTLED for stamp in times.values()):
        times = {}
    if times and len(stamps) >= WORTH_CACHING and not listing.containers:
        about = {"keys": _keys(root, config), "targets": config.targets, "notes": listing.notes, "times": times}
        text = json.dumps(about | {"root": str(index.root), "facts": {key: getattr(index, key) for key in FACTS}})
        arrays = {key: vars(index)[key] for key in ("domain", "label", "part", "region")}
        group = index.group if index.group.any() else NO_GROUP
        save_arrays(cache, about=bytearray(text.encode()), group=group, **arrays, **vars(index.files))
    return Found(index, index.files, stamps, listing.notes, config.targets, times, bool(listing.containers))


def _keys(root: Path, config: DataConfig) -> dict[str, object]:
    targets = config.targets if config.sources or config.min_domain_size else None  # or else every domain is listed
    return {key: getattr(config, key) for key in READING_KEYS + MATCHING_KEYS} | {"root": str(root), "targets": targets}


def _times(paths: list[str]) -> dict[str, list[int]]:
    """A folder's times move when a name in it comes or goes."""
    times = {}
    for path in paths:
        try:
            status = Path(path).stat()
            times[path] = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        except OSError:
            times[path] = []
    return times


def _refuse_conflicts(index: Index, stamps: Ints, config: DataConfig) -> None:
    """Refuses a path that is listed under two classes or domains. Equal paths have equal stamps, which finds them."""
    ordered = np.sort(stamps[stamps != NO_STAMP])
    for stamp in ordered[1:][ordered[1:] == ordered[:-1]]:
        first, second = (index.files[row] for row in np.flatnonzero(stamps == stamp)[:2])
        if first == second:
            raise UserError(
                f"{first} is listed with two labels or two domains{lines_of(first, index.annotations, config)}. "
                "Keep one. If an image may have several labels, set data.multilabel=true."
            )
