"""skipped.jsonl: every file that a run has left out. It also serves to rebuild the run's index."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastdg.common.atomic import write_atomically
from fastdg.common.text import parse_json

SkippedRecords = dict[str, dict[str, Any]]  # by path


def read_skipped(path: Path) -> SkippedRecords:
    with suppress(OSError, ValueError, KeyError, TypeError):  # without it, a resume says which images are missing
        return {line["path"]: line for line in map(parse_json, path.read_text().splitlines())}
    return {}


def lost_on_the_way(path: Path) -> SkippedRecords:
    """For each file that went bad during the run, the place that it had in the index."""
    return {file: line["place"] for file, line in read_skipped(path).items() if "place" in line}


def write_skipped(path: Path, lines: SkippedRecords) -> None:
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines.values()).encode())
