"""The report on every run below a folder, before any format."""

import logging
from dataclasses import replace
from pathlib import Path

from fastdg.common.errors import UserError, suggest
from fastdg.config.checks import types_of, whole_key
from fastdg.report.adapted import adapted_tables
from fastdg.report.caveats import warnings_of
from fastdg.report.machine_paths import shortener
from fastdg.report.protocols import all_tables
from fastdg.report.runs import Entry, find_runs
from fastdg.report.selection import LEAVE_ONE_OUT, SOURCE, needed_runs
from fastdg.report.study import entries_of, studies

log = logging.getLogger(__name__)

NEVER_ROWS = ("seed", "data.target")


class Report:
    def __init__(self, folder: Path, by: list[str], rule: str, oracle: bool) -> None:
        """Each value of the keys in `by` gets a row, and `oracle` adds its column."""
        adapted = adapted_tables(folder)
        runs = find_runs(folder, may_be_none=bool(adapted))
        _check_rule(rule, runs)
        self.title, self.rule = folder.resolve().name, rule
        self.shorten = shortener([folder, *(value for run in runs for key, value in run.keys.items() if key != "out")])
        self.studies = [
            replace(study, groups=[replace(group, name=self.shorten(group.name)) for group in study.groups])
            for study in studies(runs, _row_keys(by, runs))
        ]
        self.tables = [*all_tables(self.studies, oracle, rule), *adapted]

    def warn(self) -> None:
        if missing := sum(not run.result for study in self.studies for run in needed_runs(study, self.rule)):
            log.warning("%d of the runs have not finished, and their cells are marked", missing)
        for study in self.studies:
            for warning in warnings_of(study, self.rule):
                log.warning("%s", warning)


def _check_rule(rule: str, runs: list[Entry]) -> None:
    if rule != SOURCE and not any(run.keys["data.target"] for run in runs):
        raise UserError(f"--select {rule} needs runs that have a data.target, and these have none. Leave it out.")
    if rule == LEAVE_ONE_OUT and not any(run.folds for run in runs):
        raise UserError(
            "--select leave_one_out needs further runs, in which each source is held out too. "
            "To train them, run the sweep again with --select leave_one_out."
        )


def _row_keys(given: list[str], runs: list[Entry]) -> list[str]:
    for key in given:
        types_of(whole_key(key))  # refuses an unknown key
        if key in NEVER_ROWS:
            log.warning("--by %s has no effect: seeds are averaged, and targets are the columns", key)
        elif (mapping := whole_key(key)) != key and key not in (known := entries_of(mapping, runs)):
            cure = suggest(key, known) if known else f"None has any entry in {mapping}."
            raise UserError(f"--by {key}: no run here sets that key. {cure}")
    return [key for key in given if key not in NEVER_ROWS]
