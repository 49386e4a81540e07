"""The report on every run below a folder, before any format."""

import logging
from dataclasses import replace
from pathlib import Path

from fastdg.common.errors import UserError, listed, suggest
from fastdg.config.checks import KEYS, types_of, whole_key
from fastdg.report.adapted import adapted_tables
from fastdg.report.baselines import baseline
from fastdg.report.caveats import warnings_of
from fastdg.report.domainbed.joining import with_theirs
from fastdg.report.domainbed.records import TheirRun, read_runs
from fastdg.report.domainbed.rows import THEIR_KEYS, TheirRow
from fastdg.report.machine_paths import shortener
from fastdg.report.protocols import all_tables
from fastdg.report.rules import LEAVE_ONE_OUT, SOURCE
from fastdg.report.runs import Entry, find_runs, folders_below
from fastdg.report.selection import needed_runs
from fastdg.report.study import entries_of, studies

log = logging.getLogger(__name__)

NEVER_ROWS = ("seed", "data.target")


class Report:
    def __init__(
        self, folder: Path, by: list[str], rule: str, oracle: bool, against: str | None = None, partial: bool = False
    ) -> None:
        """The arguments are the command's options."""
        runs, adapted = find_runs(folder), adapted_tables(folder, against)
        theirs, unread = read_runs(each for each, _ in folders_below(folder))
        self.unread = [f"no run of DomainBed's can be read from {listed(unread, '; ')}."] if unread else []
        if not (runs or theirs or adapted):
            cure = "Name the `out` of `fastdg train` or `fastdg sweep`, or a folder of DomainBed's runs."
            raise UserError(f"{''.join(self.unread) or f'there is no run in {folder}.'} {cure}")
        if partial and not theirs:
            log.warning("--partial has no effect, since it is for DomainBed's runs and there are none here")
        self.title, self.rule, by = folder.resolve().name, rule, _row_keys(by, runs, theirs)
        self.shorten = shortener([folder, *(value for run in runs for key, value in run.keys.items() if key != "out")])
        ours = [
            replace(study, groups=[replace(group, name=self.shorten(group.name)) for group in study.groups])
            for study in studies(runs, [key for key in by if whole_key(key) in KEYS])
        ]
        self.studies = [
            replace(study, doubts=study.doubts + self.unread) if study.theirs else study
            for study in with_theirs(ours, theirs, by, partial)
        ]
        _check_rule(rule, runs, [row for study in self.studies for row in study.theirs])
        compared = baseline(against, self.studies, [row.name for table in adapted for row in table.rows])
        self.tables = [*all_tables(self.studies, oracle, rule, compared), *adapted]

    def warn(self) -> None:
        if missing := sum(
            not (run.result or run.stop) for study in self.studies for run in needed_runs(study, self.rule)
        ):
            log.warning("%d of the runs have not finished, and their cells are marked", missing)
        warnings = (warning for study in self.studies for warning in warnings_of(study, self.rule))
        for warning in dict.fromkeys([*self.unread, *warnings]):
            log.warning("%s", warning)


def _check_rule(rule: str, runs: list[Entry], theirs: list[TheirRow]) -> None:
    if rule != SOURCE and not theirs and not any(run.keys["data.target"] for run in runs):
        raise UserError(f"--select {rule} needs runs that have a data.target, and these have none. Leave it out.")
    if rule == LEAVE_ONE_OUT and not (any(run.folds for run in runs) or any(row.folds for row in theirs)):
        how = "the sweep again with --select leave_one_out" if runs else "DomainBed's sweep without --single_test_envs"
        why = "--select leave_one_out needs further runs, in which each source is held out too"
        raise UserError(f"{why}. To train them, run {how}.")


def _row_keys(given: list[str], runs: list[Entry], theirs: list[TheirRun]) -> list[str]:
    their_keys = sorted({key for run in theirs for key in run.hparams} | {"hparams_seed"}) if theirs else []
    for key in given:
        if key in their_keys:
            continue
        if not (runs or key in (*THEIR_KEYS, *NEVER_ROWS)) and theirs:
            raise UserError(f"--by {key}: DomainBed's runs here have no such setting. {suggest(key, their_keys)}")
        types_of(whole_key(key))  # refuses an unknown key
        if key in NEVER_ROWS:
            log.warning("--by %s has no effect: seeds are averaged, and targets are the columns", key)
        elif (mapping := whole_key(key)) != key and key not in (known := entries_of(mapping, runs)):
            cure = suggest(key, known) if known else f"None has any entry in {mapping}."
            raise UserError(f"--by {key}: no run here sets that key. {cure}")
    return [key for key in given if key not in NEVER_ROWS]
