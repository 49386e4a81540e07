"""One run of a sweep: as it is planned, and as a process with a command, a log and a step that it has reached."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastdg.common.atomic import writing
from fastdg.common.errors import UserError
from fastdg.common.processes import STARTED_BY
from fastdg.common.text import parse_json
from fastdg.config.presets import Settings
from fastdg.run import Result, Run

LOG = "log.txt"


class Draw(NamedTuple):
    """A trial of a random search, other than the defaults."""

    row: str
    trial: int
    ranges: dict[str, str]  # each key's distribution
    sources: dict[str, str]  # and whose that is


@dataclass
class PlannedRun:
    config: str
    arguments: list[str]  # for `fastdg train`, without `out`
    keys: Settings
    varied: list[str]  # the keys that have several values in its arm
    rows: list[str] = field(default_factory=list)  # the names of the arms that it belongs to
    folder: str = ""  # inside the sweep's
    name: str = ""  # of its first arm
    trial: int = 0  # the first that has these keys
    searched: list[str] = field(default_factory=list)  # the keys that the trials of its arm draw
    draws: list[Draw] = field(default_factory=list)  # two trials may come out the same
    folds: dict[str, "PlannedRun"] = field(default_factory=dict)  # by the source that each holds out
    is_fold: bool = False
    former: Settings = field(default_factory=dict)  # as `Config.former`

    @property
    def steps(self) -> int | None:
        """None if the run chooses them."""
        steps = self.keys["train.steps"]
        return steps if isinstance(steps, int) else None


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    arguments: list[str]  # of `fastdg train`
    steps: int | None

    def start(self, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        """If this process is killed, the run gets SIGTERM, and so saves and lets go of its folder."""
        command = [sys.executable, "-m", "fastdg", "train", *self.arguments, f"out={self.folder}"]
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / LOG).open("ab") as log:
                return subprocess.Popen(
                    command,
                    env=os.environ | environment | {STARTED_BY: str(os.getpid())},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,  # Ctrl-C reaches it once, through the sweep
                )

    def result(self) -> Result | None:
        """None unless it has finished all its steps."""
        with suppress(UserError):
            result = Run(self.folder).result
            return result if self.steps in (None, result.steps) else None
        return None

    def last_message(self) -> str:
        return _last_line(self.folder / LOG).removeprefix("error: ")


def step_reached(folder: Path) -> int:
    with suppress(ValueError, KeyError):
        return int(parse_json(_last_line(folder / "metrics.jsonl"))["step"])
    return 0


def _last_line(path: Path) -> str:
    with suppress(OSError, IndexError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**14))
        return file.read().decode(errors="replace").strip().splitlines()[-1]
    return ""
