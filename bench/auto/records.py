"""The file of figures, which has a line of JSON for each run."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError, first_line


@dataclass(frozen=True)
class Case:
    """What sets a run apart."""

    data: str  # the name of its folder, without the path, so that the file can be published
    hardware: str
    keys: str  # those that were given and have no field here
    arm: str
    budget: float | None  # train.minutes
    target: str
    seed: int

    @property
    def conditions(self) -> tuple[str, str]:
        """Runs can share a table only if these are the same."""
        return self.hardware, self.keys


@dataclass(frozen=True)
class Record(Case):
    accuracy: float  # on the target, in percent
    probe_accuracy: float | None  # of the same run's plain probe
    val_accuracy: float
    minutes: float | None  # from starting Python to the result. None with a shared cache, which saves time
    peak_gb: float
    model: str
    probed: int | None  # probe.images
    views: int
    steps: int
    selected_step: int
    loader: str
    commit: str | None

    def is_of(self, case: Case) -> bool:
        return asdict(case).items() <= asdict(self).items()


def read_records(path: Path) -> list[Record]:
    try:
        return [Record(**json.loads(line)) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is not a file of this benchmark's figures: {first_line(error)}.") from None


def write_records(path: Path, records: list[Record]) -> None:
    write_atomically(path, "".join(f"{json.dumps(asdict(record))}\n" for record in records).encode())
