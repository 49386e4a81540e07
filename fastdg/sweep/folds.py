"""The further runs of leave-one-domain-out selection. Each is a run again, with one of its sources held out too."""

from collections.abc import Iterator
from dataclasses import replace

from fastdg.common.errors import UserError
from fastdg.config.checks import as_given
from fastdg.config.loading import load_quietly
from fastdg.config.presets import Settings
from fastdg.config.schema import Config
from fastdg.config.spelling import as_argument
from fastdg.data.wilds_split import wants_wilds_split
from fastdg.sweep.jobs import PlannedRun

OPTION = "--select leave_one_out"


def folds_of(run: PlannedRun, config: Config, domains: list[str]) -> Iterator[tuple[str, PlannedRun]]:
    """By the source that is held out. As in DomainBed, it is a second target, so two targets may share a fold."""
    data = config.data
    if wants_wilds_split(data):
        raise UserError(f"WILDS's split selects on its own OOD validation set. Leave out {OPTION}.")
    sources = data.sources or [name for name in domains if name not in data.targets]
    if not data.targets:
        raise UserError(f"{OPTION} needs a target. To choose settings for all the domains, use `fastdg forecast`.")
    if len(sources) < 2:
        raise UserError(
            f"{OPTION} holds out one source at a time, so it needs two besides the target, and {data.root} has "
            f"{len(sources)} here. Select by source validation."
        )
    if "train.steps" in config.unsized:
        raise UserError(f"{OPTION} compares runs step by step, and train.steps is auto here. Give it a number.")
    if "model.name" in config.unsized:
        raise UserError(f"{OPTION} needs one backbone in a run and its folds, and model.name is auto here. Name one.")
    for held_out in sources:
        own: Settings = {"data.target": sorted([*data.targets, held_out])}
        own["data.sources"] = data.sources and [name for name in sources if name != held_out]
        yield held_out, _with_keys(run, run.keys | own, list(own))


def _with_keys(run: PlannedRun, wanted: Settings, changed: list[str]) -> PlannedRun:
    """A config's rows may give each target its own settings, and a fold must keep those of its run."""
    arguments = [each for each in run.arguments if each.partition("=")[0] not in changed]
    for _ in wanted:  # a key that is set may bring in another row
        arguments += [as_argument(key, wanted[key]) for key in changed]
        keys = as_given(load_quietly(run.config, arguments))
        changed = [key for key in keys if key != "out" and keys[key] != wanted[key]]
        if not changed:
            return replace(run, arguments=arguments, keys=wanted, rows=[], draws=[], folds={}, is_fold=True)
    raise UserError(f"{OPTION} cannot give a fold its run's {changed[0]}. Take that key out of the config's rows.")
