"""What to expect on a new domain: each domain is left out in turn, for one recipe or a few."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from fastdg.common.errors import TrainingError, UserError, listed, suggest
from fastdg.config.checks import as_given, whole_key
from fastdg.config.loading import load_quietly
from fastdg.config.sizing import AUTO, FROM_SOURCES, OF_THE_WEIGHTS, SET_WHERE_NULL, is_left_to_the_run
from fastdg.data.index.building import build_index
from fastdg.data.split import source_domains
from fastdg.data.synthetic import data_root
from fastdg.data.wilds import TEST, WILDS
from fastdg.data.wilds_split import wants_wilds_split
from fastdg.run import Result, Run
from fastdg.run.differences import changed_keys
from fastdg.run.formats import POOLED_FIGURES
from fastdg.run.stop import read_stop
from fastdg.sweep.jobs import Job, PlannedRun
from fastdg.sweep.outlook import LEVEL, prediction_interval, without_hindsight
from fastdg.sweep.plan import as_list, plan_runs
from fastdg.sweep.recipes import SWAD, Grid, Recipe
from fastdg.sweep.search import separate

log = logging.getLogger(__name__)

FORMAT = 2
NAME, FOLDS = "forecast.json", "held-out"
DOMAIN_KEYS = ("data.target", "data.sources")
# These say which images there are, so every recipe has to share them.
OF_THE_DATA = ("data.root", "data.layout", "data.min_domain_size", "data.small_domains", *DOMAIN_KEYS)

Candidates = dict[str, list[PlannedRun]]  # by its name, each recipe's run for each domain and seed


def plan_folds(recipe: Recipe, given: Grid) -> Candidates:
    """A `data.target` among the keys is in no fold, so that it has no say in the choice."""
    grids = [recipe.grid | arm.grid | given for arm in recipe.arms]
    if len(recipe.configs) > 1:
        raise UserError("a forecast is for one data set, and this sweep file has several configs.")
    if recipe.trials or recipe.space == SWAD or any(separate([grid])[1] for grid in grids):
        raise UserError(
            "a forecast has no random search. List the values to compare, or use `fastdg sweep --trials N`."
        )
    for key in OF_THE_DATA:
        if len({value for grid in grids for value in grid.get(key, [None])}) > 1:
            raise UserError(f"a forecast compares recipes on the same images, so {key} takes one value.")
    first = {"data.target": "null"} | {key: values[0] for key, values in grids[0].items()}
    data = load_quietly(recipe.configs[0], [f"{key}={value}" for key, value in first.items()]).data
    if wants_wilds_split(data):
        raise UserError(
            "a forecast leaves out each domain in turn, and WILDS's split is fixed. Set data.split=domainbed."
        )
    keys = [f"{key}={values[0]}" for key, values in grids[0].items() if key != "data.sources"]
    in_file = "" if "data.target" in grids[0] else listed(load_quietly(recipe.configs[0], keys).data.targets)
    if in_file and not (in_file == TEST and data.layout in WILDS):
        log.warning("the config's target, %s, is one more domain here. Add data.target=… to keep it out", in_file)
    every = build_index(data_root(data.root), replace(data, target=None, sources=None))
    for name in (*data.targets, *(data.sources or ())):
        if name not in every.domains:
            raise UserError(f"unknown domain '{name}' in {data.root}. {suggest(name, every.domains)}")
    if len(domains := source_domains(every, data)) < 2:
        raise UserError(
            f"a forecast leaves out one domain at a time, so it needs two, and it has {len(domains)}. "
            "Give the images of each camera or site a domain of their own."
        )

    runs: Candidates = defaultdict(list)
    for left_out in domains:
        fold = {"data.target": [as_list([left_out])]}
        if domains != every.domains:
            fold["data.sources"] = [as_list([name for name in domains if name != left_out])]
        for run in plan_runs(recipe, given | fold, None):
            run.contest = repr([left_out, run.keys["seed"]])
            # As they were written, since an `auto` has another value in each fold.
            tuned = [each for each in run.arguments if _is_part_of_the_recipe(each, run)]
            runs[", ".join(dict.fromkeys([*run.rows[0].split(", "), *tuned]))].append(run)
    return runs


def _is_part_of_the_recipe(argument: str, run: PlannedRun) -> bool:
    key = whole_key(argument.partition("=")[0])
    return key in run.varied and key not in ("method", "seed")


def conclude(candidates: Candidates, grid: Grid, out: Path, by: str | None) -> tuple[dict[str, Any], Job]:
    """Once every fold has finished: what forecast.json holds, and the job that trains the best recipe."""
    candidates = _without_the_diverged(candidates, out / FOLDS)
    results = {name: [Run(out / FOLDS / run.folder).result for run in runs] for name, runs in candidates.items()}
    by = by or _figure_to_compare([result for own in results.values() for result in own])
    recipes = {name: _figures(name, own, by) for name, own in results.items()}
    chosen = max(candidates, key=lambda name: recipes[name]["mean"])
    folds = results[chosen]
    final = final_job(candidates[chosen][0], grid, out, backbone_of(folds))
    fair = without_hindsight([own["by_domain"] for own in recipes.values()])
    found = {
        "format": FORMAT,
        "by": by,
        "recipes": list(recipes.values()),
        "chosen": chosen,
        "range": prediction_interval(fair, {fold.target: fold.images[fold.target] for fold in folds}),
        "level": LEVEL,
        "optimistic": len(recipes) > 1,
        "final": final.name,
        "caveats": [{"left_out": fold.target, **caveat} for fold in folds for caveat in fold.caveats],
    }
    return found, final


def _without_the_diverged(candidates: Candidates, folder: Path) -> Candidates:
    lost = [name for name, runs in candidates.items() if any(read_stop(folder / run.folder) for run in runs)]
    if len(lost) == len(candidates):
        raise TrainingError("every recipe has diverged without one of the domains. Add a lower optim.lr.")
    if lost:
        log.warning("these recipes have diverged, and are left out: %s", listed(lost, "; "))
    return {name: runs for name, runs in candidates.items() if name not in lost}


def _figure_to_compare(results: list[Result]) -> str:
    """Accuracy, unless a run was selected by a figure that minds rare classes."""
    used = (name for name in POOLED_FIGURES if any(result.selected_by == name for result in results))
    return next((name for name in used if all(f"target_{name}" in result for result in results)), "accuracy")


def _figures(name: str, results: list[Result], by: str) -> dict[str, Any]:
    domains = dict.fromkeys(result.target for result in results)
    by_domain = {domain: fmean(own[f"target_{by}"] for own in results if own.target == domain) for domain in domains}
    found = {"name": name, "by_domain": by_domain, "mean": fmean(by_domain.values())}
    found |= {"range": [min(by_domain.values()), max(by_domain.values())]}
    return found | {"source_validation": fmean(result[f"val_{by}"] for result in results)}


def backbone_of(folds: list[Result]) -> str:
    """`auto` takes a larger backbone if time allows, so the final run, which has more images, has to be told which."""
    counts = Counter(result["model"] for result in folds)
    ((backbone, _),) = counts.most_common(1)
    if others := sorted(counts.keys() - {backbone}):
        log.warning(
            "the final model is %s, but some of the forecast is from %s. Set model.name to forecast that very model",
            *(backbone, listed(others)),
        )
    return str(backbone)


def final_job(run: PlannedRun, grid: Grid, out: Path, backbone: str) -> Job:
    """The recipe and seed of `run`, on every domain. If another recipe won before, that one's folder stays."""
    keys = {"data.target": "null"} | {key: grid[key][0] for key in DOMAIN_KEYS if key in grid}
    if run.keys["model.name"] == AUTO:
        keys["model.name"] = backbone
    arguments = [each for each in run.arguments if each.partition("=")[0] not in (*DOMAIN_KEYS, *keys)]
    arguments += [f"{key}={value}" for key, value in keys.items()]
    config = load_quietly(run.config, arguments)
    # A run may have put other values in place of these, to suit its weights. The folds have done the same.
    of_a_fold = Run(out / FOLDS / run.folder)
    suited = {key: of_a_fold.keys[key] for key in OF_THE_WEIGHTS if of_a_fold.exists and key not in keys}
    wanted = {key: suited.get(key, value) for key, value in as_given(config).items() if value != AUTO}
    to_choose = {key for key in config.unsized if is_left_to_the_run(config) or key in FROM_SOURCES}

    def is_free(name: str) -> bool:
        if not (there := Run(out / name)).exists:
            return True
        own = {*there.chosen, *(there.for_auto.keys() & to_choose)}
        stored = there.keys | dict.fromkeys(own & {*SET_WHERE_NULL})
        if to_choose != own - {*SET_WHERE_NULL, *keys}:  # a value that was given does not stand for `auto`
            return False
        return wanted.get("train.steps") in (None, stored["train.steps"]) and not changed_keys(stored, wanted)

    name = next(filter(is_free, (f"final-{number}" if number > 1 else "final" for number in count(1))))
    return Job(name, out.absolute() / name, [run.config, *arguments], None)
