"""A run that trains no further. stopped.json says why it has no result, and is removed if it does go on."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastdg.common.atomic import write_atomically, writing
from fastdg.common.errors import check_format
from fastdg.common.text import parse_json
from fastdg.run.formats import BEFORE_RETRAINING, CHECKPOINTS, STOP_FILE, STOP_FORMAT

DIVERGED, HALVED = "diverged", "halving"


class Stop(NamedTuple):
    why: str
    step: int


def read_stop(folder: Path) -> Stop | None:
    """A run whose file is damaged is just unfinished."""
    return _read(folder) or _read(folder / BEFORE_RETRAINING)


def _read(folder: Path) -> Stop | None:
    stored = {}
    with suppress(OSError, ValueError, TypeError):
        stored = dict(parse_json((folder / STOP_FILE).read_bytes()))
    if not (isinstance(stored.get("format"), int) and isinstance(stored.get("step"), int)):
        return None
    check_format(folder / STOP_FILE, stored["format"], STOP_FORMAT)
    return Stop(stored["why"], stored["step"]) if stored.get("why") in (DIVERGED, HALVED) else None


def set_stop(folder: Path, stop: Stop | None) -> None:
    if stop:
        write_atomically(folder / STOP_FILE, json.dumps({"format": STOP_FORMAT, **stop._asdict()}).encode() + b"\n")
    else:
        with writing(folder):
            for each in (folder, folder / BEFORE_RETRAINING):
                (each / STOP_FILE).unlink(missing_ok=True)


def delete_checkpoints(folder: Path) -> None:
    for each in (folder, folder / BEFORE_RETRAINING):
        shutil.rmtree(each / CHECKPOINTS, ignore_errors=True)
