"""The first release knew a file only by its length and its last bytes, and it misread some TIFF files."""

import logging

import numpy as np

from fastdg.data.index import Index
from fastdg.data.index.headers import Encoding
from fastdg.run.upgrade import Stored

log = logging.getLogger(__name__)


def misreading(index: Index, stored: Stored) -> str:
    """Why these very files look different now to the run that `stored` is of, if they do."""
    rows = np.flatnonzero(index.headers["encoding"] == Encoding.UNUSUAL_TIFF)
    if _began(stored) and len(rows) and not index.plain:
        return f"an earlier fastdg misread some of its files, such as {index.files[rows[0]]}"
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
