"""The first release knew a file only by its length and its last bytes, and it misread some TIFF files."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastdg.data.depth import full_white, white_is_zero
from fastdg.data.images import Unreadable, open_image, reading
from fastdg.data.index import Index
from fastdg.run.upgrade import Stored

log = logging.getLogger(__name__)


def misreading(index: Index, stored: Stored) -> str:
    """Why these very files look different now to the run that `stored` is of, if they do."""
    for row in np.flatnonzero(index.headers["deep"]).tolist() if _began(stored) and not index.plain else ():
        with suppress(Unreadable), reading(), Path(index.path(row)).open("rb") as file, open_image(file) as image:
            if white_is_zero(image) or full_white(image) == 2**12 - 1:
                return f"this fastdg reads some of its files differently, such as {index.files[row]}"
    return ""


def warn_if_unsure(index: Index, stored: Stored) -> None:
    if _began(stored) and len(np.unique(index.headers["digest"])) < len(np.unique(index.headers["content"])):
        log.warning(
            "an earlier fastdg began this run, and recorded only each file's length and last bytes. Some files in "
            "%s have those in common, so it cannot be told whether they have been swapped or changed since",
            index.root,
        )


def _began(stored: Stored) -> bool:
    return not (stored.get("contents") or stored.get("content_fingerprint"))
