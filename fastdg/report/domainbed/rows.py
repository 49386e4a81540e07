"""Groups DomainBed's runs into rows, and chooses among a row's runs by DomainBed's own three rules."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastdg.config.domainbed import SHARED
from fastdg.config.spelling import named, spelled
from fastdg.report.domainbed.data_sets import NEVER_AUGMENTED, ON_RESNET
from fastdg.report.domainbed.records import Record, TheirRun
from fastdg.report.rules import LEAVE_ONE_OUT, ORACLE

MARK = "(DomainBed)"
ADAPTING = "domain_adaptation"

# Runs that differ in these are separate experiments. Each has the value that it had before DomainBed recorded it.
CONDITIONS = {"task": "domain_generalization", "holdout_fraction": 0.2, "uda_holdout_fraction": 0}
CONDITIONS |= dict.fromkeys(["resnet18", "resnet50_augmix", "vit", "dinov2", "class_balanced"], False)
CONDITIONS |= {"freeze_bn": True, "data_augmentation": True}
THEIR_KEYS = {key: names[0] for key, names in SHARED.items() if key != "optim.beta1"}  # which only DANN reads
THEIR_KEYS |= {"data.holdout": "holdout_fraction", "train.steps": "steps"}
BACKBONES = {"vit": "DINOv2", "resnet50_augmix": "resnet50.ram_in1k", "resnet18": "resnet18.tv_in1k"}  # the first wins


class Pick(NamedTuple):
    run: TheirRun
    record: Record
    score: float  # by which it was chosen


@dataclass(frozen=True, eq=False)
class TheirRow:
    """One algorithm under one set of conditions: every target, seed and trial."""

    row: str  # the algorithm
    split_by: dict[str, Any]  # what sets it apart
    domains: list[str]  # by their numbers
    runs: list[TheirRun]
    folds: list[TheirRun]  # with two domains held out, for leave-one-domain-out selection
    is_dealt_out: bool  # whether `--by` may have given its trials to other rows
    partial: bool  # whether unfinished runs count

    @property
    def name(self) -> str:
        parts = (text for key, value in self.split_by.items() for text in named(key, value))
        return ", ".join([f"{self.row} {MARK}", *parts])

    @property
    def seeds(self) -> list[int]:
        return sorted({run.seed for run in (*self.runs, *self.folds)})

    @cached_property
    def by_target(self) -> dict[str, list[TheirRun]]:
        """A run with several targets serves the column of each."""
        found = defaultdict(list)
        for run in self.runs:
            for number in sorted(run.held_out):
                found[self.domains[number]].append(run)
        return dict(found)

    @property
    def conditions(self) -> dict[str, Any]:
        return {key: self.split_by.get(key) for key in (*CONDITIONS, "steps", "sources")}

    @property
    def trained_on(self) -> set[str]:
        return set(self.split_by.get("sources") or ())

    @property
    def is_augmented(self) -> bool:
        return any(
            run.args["dataset"] not in NEVER_AUGMENTED and settings_of(run)["data_augmentation"] for run in self.runs
        )

    def values_of(self, key: str) -> list[str]:
        return sorted({spelled(key, run.hparams[key]) for run in self.runs if key in run.hparams})

    def needed_runs(self, rule: str) -> list[TheirRun]:
        return [*self.runs, *self.folds] if rule == LEAVE_ONE_OUT else self.runs

    def choose(self, target: str, rule: str) -> dict[int, Pick]:
        """By seed. A seed is left out if it lacks a trial that another has, or a run is not ready: it might have won.

        Of equals, the last trial and its first step win.
        """
        runs, found = self.by_target.get(target, []), {}
        wanted = {run.setting for run in runs if not (self.is_dealt_out and run.trial)}
        for seed in self.seeds:
            own = sorted((run for run in runs if run.seed == seed), key=lambda run: -run.trial)
            picks = [pick for run in own if (pick := self._best_step(run, rule))]
            is_whole = {pick.run.setting for pick in picks} == wanted | {run.setting for run in own}
            if picks and (is_whole or self.partial):
                found[seed] = max(picks, key=lambda pick: pick.score)
        return found

    def figures(self, target: str, rule: str, on_sources: bool) -> dict[int, float]:
        return {
            seed: validation(pick.run, pick.record) if on_sources else pick.record.large[self.domains.index(target)]
            for seed, pick in self.choose(target, rule).items()
        }

    def _best_step(self, run: TheirRun, rule: str) -> Pick | None:
        if run.fault and not self.partial:
            return None
        if rule == ORACLE:
            return Pick(run, last := run.records[-1], _mean(last.small[number] for number in sorted(run.held_out)))
        if rule == LEAVE_ONE_OUT:
            curves = [self._fold_curves.get((run.seed, run.setting, run.held_out, each), {}) for each in run.sources]
            shared = [record for record in run.records if all(record.step in curve for curve in curves)]
            picks = [Pick(run, record, _mean(curve[record.step] for curve in curves)) for record in shared]
        else:
            picks = [Pick(run, record, validation(run, record)) for record in run.records]
        return max(picks, key=lambda pick: pick.score, default=None)

    @cached_property
    def _fold_curves(self) -> dict[tuple[Any, ...], dict[int, float]]:
        """The accuracy on the source that is held out too, by step. Of two copies, a finished one counts."""
        return {
            (fold.seed, fold.setting, fold.held_out - {source}, source): {
                record.step: record.large[source] for record in fold.records
            }
            for fold in sorted(self.folds, key=lambda fold: not fold.fault)
            for source in fold.held_out
            if self.partial or not fold.fault
        }


def validation(run: TheirRun, record: Record) -> float:
    return _mean(record.small[number] for number in run.sources)


def _mean(values: Iterable[float]) -> float:
    """numpy's, since one that rounds otherwise would break DomainBed's ties otherwise."""
    return float(np.add.reduce(listed := list(values))) / len(listed)


def settings_of(run: TheirRun) -> dict[str, Any]:
    return CONDITIONS | run.args | run.hparams | {"steps": run.steps}


def as_our_keys(run: TheirRun) -> dict[str, Any]:
    """Those of its settings that one of our keys stands for."""
    own = settings_of(run)
    keys = {key: own[name] for key, name in THEIR_KEYS.items() if name in own} | {"data.split": "domainbed"}
    if run.args["dataset"] not in ON_RESNET:  # the others may have another network, which ignores the rest
        return {key: value for key, value in keys.items() if key != "model.dropout"}
    backbone = next((name for flag, name in BACKBONES.items() if own[flag]), "resnet50.tv_in1k")
    keys |= {"model.name": backbone, "model.freeze_bn": own["freeze_bn"], "data.image_size": 224}
    return keys | {"data.balance": "classes" if own["class_balanced"] else "none"}


def rows_of(runs: list[TheirRun], domains: list[str], by: list[str], partial: bool) -> list[TheirRow]:
    """The runs are one data set's. A key in `by` may have our name or DomainBed's."""
    by = [THEIR_KEYS.get(key, key) for key in by]
    has_folds = any(len(run.held_out) == 1 for run in runs)  # or else two targets were wanted for their own sake
    values = {}
    for run in runs:
        own, is_usual = settings_of(run), len(run.held_out) <= 1 + has_folds
        values[run] = {key: own[key] for key in (*CONDITIONS, "steps", *by) if key in own}
        values[run]["sources"] = None if is_usual else [domains[number] for number in run.sources]
    spread = defaultdict(set)
    for own in values.values():
        for key, value in own.items():
            spread[key].add(repr(value))
    rows: dict[str, TheirRow] = {}
    for run in sorted(runs, key=lambda run: (run.args["algorithm"] != "ERM", run.args["algorithm"])):
        split_by = {
            key: value
            for key, value in values[run].items()
            if (value if key == "sources" else len(spread[key]) > 1 or value == ADAPTING)
        }
        new = TheirRow(run.args["algorithm"], split_by, domains, [], [], bool(split_by.keys() & by), partial)
        row = rows.setdefault(new.name, new)
        (row.folds if len(run.held_out) == 2 and has_folds else row.runs).append(run)
    return list(rows.values())
