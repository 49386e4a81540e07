"""Which row each row is compared with: ERM, or the one that `--against` names."""

from collections.abc import Callable
from dataclasses import dataclass

from fastdg.common.errors import UserError, suggest
from fastdg.config.presets import DOMAINBED, full_name
from fastdg.report.domainbed.rows import MARK, TheirRow
from fastdg.report.study import Row, RunGroup, Study, saw_other_images
from fastdg.run.upgrade.corrections import OUTDATED

ERM = "ERM"


@dataclass(frozen=True)
class Baseline:
    against: str | None  # as it was asked for
    is_named: Callable[[Row], bool]

    def of(self, row: Row, study: Study) -> Row | None:
        """The one under the row's own conditions. One that was asked for also serves if it is the only one."""
        named = [other for other in study.rows if self.is_named(other)]
        alike = [other for other in named if type(other) is type(row)]
        fair = [other for other in alike if other.conditions == row.conditions]
        if len({repr(other.split_by) for other in fair}) > 1:
            fair = [other for other in fair if other.split_by == row.split_by]
        if self.against and len(named) == 1:
            fair = named
        found = max(fair, key=_precedence, default=None)
        if found is None or found is row:
            return None
        return None if saw_other_images(*(each for each in (row, found) if isinstance(each, RunGroup))) else found


def baseline(against: str | None, studies: list[Study], further_rows: list[str]) -> Baseline:
    """`against` is a row's whole name, or else a method, an arm or an algorithm."""
    rows = [row for study in studies for row in study.rows]
    if against is None:
        return Baseline(None, _is_erm)
    tests: list[Callable[[Row], bool]] = [
        lambda row: row.name == against,
        lambda row: against in _methods(row),
        lambda row: against.casefold() in (name.casefold() for name in (row.name, *_methods(row))),
    ]
    for test in tests:
        if any(map(test, rows)) or against in further_rows:
            return Baseline(against, test)
    names = [*(row.row for row in rows), *(row.name for row in rows), *further_rows]
    raise UserError(f"--against {against}: no row here has that name. {suggest(against, names)}")


def _is_erm(row: Row) -> bool:
    return row.row == ERM if isinstance(row, TheirRow) else _is_only(row, "erm") or _is_only(row, f"{DOMAINBED}:{ERM}")


def _precedence(row: Row) -> tuple[bool, bool, int]:
    return not row.name.endswith(OUTDATED), _is_only(row, "erm"), len(row.runs)


def _methods(row: Row) -> list[str]:
    if isinstance(row, TheirRow):
        return [row.row, f"{row.row} {MARK}"]
    methods = {full_name(run.keys) for run in row.runs}
    return [row.row, *(methods if len(methods) == 1 else ())]


def _is_only(row: Row, method: str) -> bool:
    return isinstance(row, RunGroup) and all(full_name(run.keys) == method for run in row.runs)
