"""Every run of a sweep, with its keys resolved, so that a mistake in any of them is found before one starts."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from fastdg.common.errors import UserError, suggest
from fastdg.config.checks import as_given, whole_key
from fastdg.config.loading import load_quietly
from fastdg.config.presets import full_name
from fastdg.config.schema import Config, DataConfig
from fastdg.config.sizing import is_left_to_the_run, sized_for
from fastdg.data.index.building import build_index
from fastdg.data.split import training_sizes
from fastdg.data.synthetic import data_root
from fastdg.data.wilds import TEST
from fastdg.data.wilds_split import check_wilds_keys, wants_wilds_split
from fastdg.run.differences import in_effect
from fastdg.sweep.folds import folds_of
from fastdg.sweep.jobs import Draw, PlannedRun
from fastdg.sweep.manifest import RECORDS
from fastdg.sweep.recipes import SWAD, Arm, Grid, Recipe
from fastdg.sweep.search import Space, draw, separate, shipped_space, swad_grid

log = logging.getLogger(__name__)

MOST_RUNS = 100_000  # for each target


def plan_runs(recipe: Recipe, given: Grid, data_folder: Path | None, leave_one_out: bool = False) -> list[PlannedRun]:
    """`data_folder` replaces the folder above each config's own data.root."""
    if recipe.space == SWAD:
        _check_swad(recipe, leave_one_out)
        recipe = replace(recipe, grid=swad_grid() | recipe.grid)
    combinations = sum(math.prod(map(len, (recipe.grid | arm.grid | given).values())) for arm in recipe.arms)
    if combinations * len(recipe.configs) * (recipe.trials or 1) > MOST_RUNS:
        what = "lists and trials" if recipe.trials else "lists"
        raise UserError(f"this sweep's {what} combine in more than the limit of {MOST_RUNS:,} ways. Shorten them.")
    if recipe.space not in (None, SWAD) and not recipe.trials:
        raise UserError("the space is that of a random search. Add --trials N.")
    planner = _Planner(recipe, leave_one_out)
    for source in recipe.configs:
        own_root = load_quietly(source).data.root
        moved = {"data.root": [str(data_folder / Path(own_root).name)]} if data_folder and own_root else {}
        for arm in recipe.arms:
            if "method" in given and not set(arm.grid.get("method", given["method"])) & set(given["method"]):
                continue  # on a sweep file, `method=` picks rows
            overrides = {key: values for key, values in given.items() if key != "method" or key not in arm.grid}
            planner.add_arm(source, own_root, arm, *separate([moved, recipe.grid, arm.grid, overrides]))
    if not planner.runs:
        raise UserError(f"no row of this sweep has method={','.join(given['method'])}.")
    if (recipe.trials or 1) > 1 and not planner.searches:
        raise UserError("this search has no key to draw. Add one, such as 'optim.lr=loguniform(1e-5,1e-3)'.")
    if planner.idle:
        log.info("these have no effect, and do not multiply the runs: %s", "; ".join(sorted(planner.idle)))
    for search in planner.searches:
        log.info("%s", search)
    if recipe.space == SWAD:
        _follow_the_first_seed(list(planner.runs.values()))
    # A whole table for one seed first, and in it for one trial.
    return sorted(planner.runs.values(), key=lambda run: (str(run.keys["seed"]).zfill(10), run.trial))


def _check_swad(recipe: Recipe, leave_one_out: bool) -> None:
    if recipe.trials:
        raise UserError("--space swad tries every setting of its grid, and draws none. Leave out --trials.")
    if leave_one_out:
        raise UserError("--space swad chooses by source validation, so it cannot go with --select leave_one_out.")


def _follow_the_first_seed(runs: list[PlannedRun]) -> None:
    first: dict[str, PlannedRun] = {}
    for run in sorted(runs, key=lambda run: int(str(run.keys["seed"]))):
        others = sorted(each for each in run.arguments if not each.startswith("seed="))
        if (leader := first.setdefault(repr([run.config, others]), run)) is not run:
            run.follows = leader


class _Planner:
    def __init__(self, recipe: Recipe, leave_one_out: bool) -> None:
        self.recipe, self.leave_one_out = recipe, leave_one_out
        self.runs: dict[str, PlannedRun] = {}  # by their keys in effect
        self.idle: set[str] = set()
        self.searches: dict[str, None] = {}  # in words
        self._known: dict[str, list[str]] = {}
        self._sizes: dict[str, list[int]] = {}

    def add_arm(self, source: str, own_root: str | None, arm: Arm, grid: Grid, given: Space) -> None:
        if given and not self.recipe.trials:
            raise UserError(f"{next(iter(given))} is a distribution, which only a random search takes. Add --trials N.")
        for settings in _product(source, grid, self._known):
            if self.leave_one_out:
                settings[RECORDS] = "true"
            used, config = _in_effect(source, settings)
            possible = [config, *_with_each_choice(source, settings, given)]
            useless = [key for key in (*settings, *given) if all(each.ignores(key) for each in possible)]
            settings = {key: value for key, value in settings.items() if key not in useless}
            self.idle |= {f"{key} on {config.method}" for key in useless if key in given or len(grid[key]) > 1}
            varied = [whole_key(key) for key in settings if len(grid.get(key, ())) > 1]
            name = arm.name or full_name(as_given(config))

            space = shipped_space(config, own_root) if self.recipe.trials and self.recipe.space != "none" else {}
            space = {key: each for key, each in space.items() if key not in grid}
            space |= {key: each for key, each in given.items() if key not in useless}
            searched = [whole_key(key) for key in space]
            defaults = PlannedRun(source, _arguments(used), {}, varied, name=name, searched=searched)
            self._add(defaults, config)
            if space:
                self._add_trials(defaults, settings, space, config.seed)

    def _add_trials(self, defaults: PlannedRun, settings: dict[str, str], space: Space, seed: int) -> None:
        ranges = {key: str(each.distribution) for key, each in sorted(space.items())}
        sources = {key: space[key].source for key in ranges}
        words = (f"{key}={text} ({sources[key]})" for key, text in ranges.items())
        self.searches[f"{defaults.name} draws {', '.join(words)}"] = None
        for trial in range(1, self.recipe.trials or 1):
            used, config = _in_effect(defaults.config, settings | draw(space, seed, trial))
            run = self._add(replace(defaults, arguments=_arguments(used), trial=trial), config)
            if (own := Draw(defaults.name, trial, ranges, sources)) not in run.draws:
                run.draws.append(own)

    def _add(self, wanted: PlannedRun, config: Config) -> PlannedRun:
        """Returns the run that has those keys, which an earlier arm or trial may have brought."""
        keys = as_given(_sized(config, self._sizes)) | {"out": None}
        run = self.runs.setdefault(repr(in_effect(keys)), replace(wanted, keys=keys, rows=[], draws=[], folds={}))
        run.former = config.former
        if wanted.name not in run.rows:
            run.rows.append(wanted.name)
        if self.leave_one_out and not run.folds:
            for source, fold in folds_of(run, config, _domains(config.data, self._known)):
                run.folds[source] = self.runs.setdefault(repr(in_effect(fold.keys)), fold)
        return run


def _in_effect(source: str, settings: dict[str, str]) -> tuple[dict[str, str], Config]:
    """Those of the settings that the run would use, and its config."""
    config = load_quietly(source, _arguments(settings))
    used = {key: value for key, value in settings.items() if not config.ignores(key)}
    return used, config if used == settings else load_quietly(source, _arguments(used))


def _with_each_choice(source: str, settings: dict[str, str], space: Space) -> Iterator[Config]:
    """A drawn value may bring other keys into use, as optim.schedule=step does."""
    for key, (distribution, _) in space.items():
        if distribution.kind == "choice":
            yield from (load_quietly(source, _arguments(settings | {key: value})) for value in distribution.arguments)


def _product(source: str, grid: Grid, known: dict[str, list[str]]) -> Iterator[dict[str, str]]:
    for values in product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        data = load_quietly(source, _arguments({"data.target": "null"} | settings)).data
        domains = _domains(data, known)
        if wants_wilds_split(data):  # it has one target, and no domain is left out in turn
            check_wilds_keys(data)
            yield {"data.target": TEST} | settings
            continue
        for name in (*data.targets, *(data.sources or ())):
            # A domain that is named is kept, however small it is.
            if name not in domains and name not in _domains(replace(data, min_domain_size=None), known):
                raise UserError(f"unknown domain '{name}' in {data.root}. {suggest(name, domains)}")
        if "data.target" in grid:
            yield settings
            continue
        targets = [name for name in domains if name not in (data.sources or ())]
        if len(domains) < 2 or not targets:
            raise UserError(f"{data.root} has no domain to hold out. Add data.target=null to sweep without a target.")
        for name in targets:
            plain = "," not in name and name[0] not in "[{" and name.lower() != "null"
            yield settings | {"data.target": name if plain else as_list([name])}


def as_list(names: list[str]) -> str:
    """As the command line takes it, whatever the names hold."""
    return "[{}]".format(",".join("'{}'".format(name.replace("'", "''")) for name in names))


def _domains(data: DataConfig, known: dict[str, list[str]]) -> list[str]:
    """Indexing here also fills the cache once, before the runs would all do it at the same time."""
    key = repr(
        [data.root, data.layout, data.columns, data.parts, data.pixels, data.min_domain_size, data.small_domains]
    )
    if key not in known:
        known[key] = build_index(data_root(data.root), replace(data, target=None, sources=None)).domains
    return known[key]


def _sized(config: Config, sizes: dict[str, list[int]]) -> Config:
    if "train.steps" not in config.unsized or is_left_to_the_run(config):
        return config
    # Only in the stratified split does the seed change how many images are held out.
    key = repr([config.data, config.unsized, config.seed if config.data.split == "stratified" else None])
    if key not in sizes:
        data = replace(config.data, copies="near") if "data.copies" in config.unsized else config.data
        sizes[key] = training_sizes(build_index(data_root(data.root), data), data, config.seed)
    return sized_for(config, sizes[key])


def _arguments(settings: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]
