"""Every run of a sweep, with its keys resolved, so that a mistake in any of them is found before one starts."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from fastdg.common.errors import UserError, suggest
from fastdg.config.checks import as_given, build
from fastdg.config.loading import load_quietly
from fastdg.config.presets import full_name
from fastdg.config.schema import Config, DataConfig
from fastdg.config.sizing import AUTO, is_left_to_the_run, sized_for
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.split import split_index
from fastdg.data.synthetic import data_root
from fastdg.data.wilds import TEST
from fastdg.data.wilds_split import check_wilds_keys, wants_wilds_split
from fastdg.results.differences import changed_keys
from fastdg.results.formats import chosen_keys, stored_keys
from fastdg.results.images import as_the_run_had_it
from fastdg.sweep.jobs import Job, PlannedRun
from fastdg.sweep.recipes import Grid, Recipe

log = logging.getLogger(__name__)

MOST_RUNS = 100_000  # for each target


def plan_runs(recipe: Recipe, given: Grid, data_folder: Path | None) -> list[PlannedRun]:
    """`data_folder` replaces the folder above each config's own data.root."""
    combinations = sum(math.prod(map(len, (recipe.grid | arm.grid | given).values())) for arm in recipe.arms)
    if combinations * len(recipe.configs) > MOST_RUNS:
        raise UserError(f"this sweep's lists combine in more than the limit of {MOST_RUNS:,} ways. Shorten them.")
    planned: dict[str, PlannedRun] = {}
    known: dict[str, list[str]] = {}
    sizes: dict[str, list[int]] = {}
    idle = set()
    for source in recipe.configs:
        own_root = load_quietly(source).data.root
        moved = {"data.root": [str(data_folder / Path(own_root).name)]} if data_folder and own_root else {}
        for arm in recipe.arms:
            if "method" in given and not set(arm.grid.get("method", given["method"])) & set(given["method"]):
                continue  # on a sweep file, `method=` picks rows
            overrides = {key: values for key, values in given.items() if key != "method" or key not in arm.grid}
            grid = moved | recipe.grid | arm.grid | overrides
            for settings in _product(source, grid, known):
                config = load_quietly(source, _arguments(settings))
                useless = [key for key in settings if config.ignores(key)]
                if useless:
                    settings = {key: value for key, value in settings.items() if key not in useless}
                    config = load_quietly(source, _arguments(settings))
                keys = as_given(_sized(config, sizes))
                idle |= {f"{key} on {config.method}" for key in useless if len(grid[key]) > 1}
                varied = [".".join(key.split(".")[:2]) for key in settings if len(grid.get(key, ())) > 1]
                fresh = PlannedRun(source, _arguments(settings), keys | {"out": None}, varied)
                run = planned.setdefault(repr(keys), fresh)
                if (name := arm.name or full_name(keys)) not in run.rows:
                    run.rows.append(name)
    if idle:
        log.info("these have no effect, and do not multiply the runs: %s", "; ".join(sorted(idle)))
    if not planned:
        raise UserError(f"no row of this sweep has method={','.join(given['method'])}.")
    return sorted(planned.values(), key=lambda run: str(run.keys["seed"]).zfill(10))  # a whole table for one seed first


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


def finished_on_this_data(runs: list[PlannedRun], jobs: list[Job]) -> set[str]:
    """The finished jobs' names. One with other keys or images is left to `fastdg train`, which says what differs."""
    done = set()
    indexes: dict[str, Index] = {}  # one at a time
    for run, job in sorted(zip(runs, jobs, strict=True), key=lambda pair: repr(build(pair[0].keys).data)):
        if not (result := job.result()):
            continue
        stored = stored_keys(job.folder) or {}
        keys = run.keys | {key: stored[key] for key in chosen_keys(job.folder) if run.keys[key] == AUTO}
        if not changed_keys(stored, keys):
            data = build(keys).data
            if repr(data) not in indexes:
                indexes = {repr(data): build_index(data_root(data.root), data)}
            if as_the_run_had_it(indexes[repr(data)], data, job.folder, result):
                done.add(job.name)
    return done


def _domains(data: DataConfig, known: dict[str, list[str]]) -> list[str]:
    """Indexing here also fills the cache once, before the runs would all do it at the same time."""
    key = repr(
        [data.root, data.layout, data.columns, data.parts, data.pixels, data.min_domain_size, data.small_domains]
    )
    if key not in known:
        known[key] = build_index(data_root(data.root), replace(data, target=None, sources=None)).domains
    return known[key]


def _sized(config: Config, sizes: dict[str, list[int]]) -> Config:
    if not config.unsized or is_left_to_the_run(config):
        return config
    # Only in the stratified split does the seed change how many images are held out.
    key = repr([config.data, config.seed if config.data.split == "stratified" else None])
    if key not in sizes:
        split = split_index(build_index(data_root(config.data.root), config.data), config.data, config.seed)
        sizes[key] = [len(rows) for rows in split.train.values()]
    return sized_for(config, sizes[key])


def _arguments(settings: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]
