"""The index's two caches, which lie outside the data. Losing one costs only time.

The catalogue is kept until a folder, list or table that it came from changes, and a header until its file's stamp does.
"""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdg.config.schema import DataConfig
from fastdg.data.index import NO_GROUP
from fastdg.data.index.catalogue import Catalogue, domains_in_use, make_catalogue
from fastdg.data.index.files import Files
from fastdg.data.index.headers import HEADER, NO_STAMP, Headers, read_headers, stamp_files
from fastdg.data.index.storage import WORTH_CACHING, cache_path, load_arrays, save_arrays
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.wilds_release import wilds_in

log = logging.getLogger(__name__)

LISTING_KEYS = (
    "layout",
    "columns",
    "parts",
    "legend",
    "encoding",
    "group_pattern",
    "rename",
    "sources",
    "min_domain_size",
    "small_domains",
    "multilabel",
    "separator",
    "uncertain",
)
SETTLED = 2 * 10**9  # nanoseconds. A later change might not move the times of something newer than this


def stamped_catalogue(root: Path, config: DataConfig) -> tuple[Catalogue, NDArray[np.int64]]:
    """The catalogue and each file's stamp. If a file is missing it may have moved, so the data is listed again."""
    path = cache_path("catalogue", root, config.pixels == "plain")
    targets = config.targets if config.sources or config.min_domain_size else None  # or else every domain is listed
    keys = {key: getattr(config, key) for key in LISTING_KEYS} | {"root": str(root), "targets": targets}
    if wilds := wilds_in(root, config):  # an earlier release may have cached another reading of this folder
        keys["layout"] = wilds.name
    if arrays := load_arrays(path):
        about = json.loads(arrays["about"].tobytes())
        # Which spelling of a class is kept depends on the targets, and a merge always leaves a warning.
        warned = any(level >= logging.WARNING for level, _ in about["notes"])
        same = about["keys"] == keys and (about["targets"] == config.targets or not warned)
        if same and about["times"] == _times(list(about["times"])):
            found = _restore(about, arrays)
            stamps = stamp_files(found.listing.root, found.files)
            if NO_STAMP not in stamps:
                domains_in_use(found.domains, config, found.listing)
                for level, message in about["notes"]:
                    log.log(level, "%s", message)
                return found, stamps

    began = time.time_ns()
    with _noting() as notes:
        found = make_catalogue(root, config)
    listing = found.listing
    stamps = stamp_files(listing.root, found.files)
    if len(stamps) >= WORTH_CACHING and not listing.containers and NO_STAMP not in stamps:
        times = _times([str(path) for path in (root, listing.legend, *listing.annotations, *listing.watched) if path])
        if all(stamp and stamp[-1] < began - SETTLED for stamp in times.values()):
            _store(path, found, {"keys": keys, "targets": config.targets, "notes": notes, "times": times})
    return found, stamps


def _store(path: Path, found: Catalogue, about: dict[str, Any]) -> None:
    listing = found.listing
    about |= {"root": str(listing.root), "layout": listing.layout, "sources": list(map(str, listing.annotations))}
    about |= {"ignored": listing.ignored, "doubts": listing.doubts, "domains": found.domains, "classes": found.classes}
    text, files = (np.frombuffer(content, np.uint8) for content in (json.dumps(about).encode(), found.files.buffer))
    optional: dict[str, Any] = {"group": found.group} if found.group.any() else {}
    if found.region is not None:
        optional["region"] = found.region
    save_arrays(path, about=text, files=files, domain=found.domain, label=found.label, part=found.part, **optional)


def _restore(about: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Catalogue:
    listing = Listing(Path(about["root"]), about["layout"], list(map(Path, about["sources"])))
    listing.ignored, listing.doubts = about["ignored"], about["doubts"]
    groups = arrays.get("group", np.broadcast_to(np.int64(NO_GROUP), len(arrays["part"])))
    rows = Files([arrays.pop("files").data]), arrays["domain"], arrays["label"], arrays["part"], groups
    return Catalogue(listing, about["domains"], about["classes"], *rows, arrays.get("region"))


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


@contextmanager
def _noting() -> Iterator[list[tuple[int, str]]]:
    """Collects what the layout readers log, to repeat it when the cache is used in their place."""
    notes: list[tuple[int, str]] = []
    logger = logging.getLogger("fastdg.data")
    handler = logging.Handler()
    handler.emit = lambda record: notes.append((record.levelno, record.getMessage()))  # type: ignore[method-assign]
    logger.addHandler(handler)
    try:
        yield notes
    finally:
        logger.removeHandler(handler)


def cached_headers(
    root: Path, files: Files, stamps: NDArray[np.int64], plain: bool, whole: bool
) -> tuple[Headers, dict[int, str]]:
    """As `read_headers` for every row. Unless `files` are the `whole` data set, the others' headers stay cached."""
    path = cache_path("headers", root, plain)
    old = load_arrays(path) or {"stamps": np.zeros(0, np.int64), "headers": np.zeros(0, HEADER)}
    old_stamps, old_headers = old["stamps"], old["headers"]
    headers = np.zeros(len(files), HEADER)
    unknown = np.arange(len(files))
    if len(old_stamps):
        order = stamps.argsort()  # searching in order is several times as fast
        found = np.empty_like(stamps)
        found[order] = np.searchsorted(old_stamps, stamps[order]).clip(max=len(old_stamps) - 1)
        headers = old_headers.take(found)
        unknown = np.flatnonzero(old_stamps[found] != stamps)
    headers[unknown], problems = read_headers(root, files, unknown, plain)

    if len(unknown) > len(problems) and len(files) >= WORTH_CACHING:
        good = stamps != NO_STAMP
        good[list(problems)] = False
        kept = slice(0) if whole else slice(None)
        distinct, rows = np.unique(np.concatenate([stamps[good], old_stamps[kept]]), return_index=True)
        save_arrays(path, stamps=distinct, headers=np.concatenate([headers[good], old_headers[kept]]).take(rows))
    return headers, problems
