"""One run of a sweep: as it is planned, and as a job with a folder, a log and a step that it has reached."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastdg.common.errors import UserError
from fastdg.common.text import parse_json
from fastdg.config.presets import Settings
from fastdg.run import Result, Run
from fastdg.run.formats import BEFORE_RETRAINING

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
    follows: "PlannedRun | None" = None  # it is trained only if that run, of the first seed, wins
    contest: str = ""  # its rivals have the same. By default, they are the runs of its cell and seed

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
    batch: int = 1  # what a step costs, roughly
    training: str = ""  # the same in jobs that one training can serve
    saves_teacher: bool = False  # only then is it sure to have one, for a twin that does too
    contests: tuple[str, ...] = ()  # the same in jobs that compete for one seed of one cell
    precedence: tuple[int, str] = (0, "")  # the lowest wins a tie, as in a report
    rungs: tuple[int, ...] = ()  # with halving, the step at which each round judges it. 0 if that is too early
    follows: str | None = None  # as in `PlannedRun`
    folds: tuple[str, ...] = ()
    keeps_checkpoints: bool = True

    @property
    def command(self) -> list[str]:
        return [*self.arguments, f"out={self.folder}"]

    def reached(self) -> int:
        """With retraining, the steps of both its runs."""
        return step_reached(self.folder / BEFORE_RETRAINING) + step_reached(self.folder)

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
