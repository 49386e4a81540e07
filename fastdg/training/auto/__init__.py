"""Gives a value to each key that is `auto` and that only the run itself can settle: by its data, device and time."""

import logging
import math
import time
from dataclasses import asdict

from fastdg.common.errors import is_out_of_memory
from fastdg.config import Config
from fastdg.config.checks import flatten
from fastdg.config.presets import Settings
from fastdg.config.sizing import EVALUATIONS, steps_for, with_keys, with_steps
from fastdg.data.index import Index
from fastdg.data.split import Split, split_index
from fastdg.models.backbones import create_backbone, has_pretrained_weights, published_as
from fastdg.models.rates import suited_rate
from fastdg.results.lineage import keys_that_keep_the_split
from fastdg.results.model_file import stored_name
from fastdg.results.run_folder import RunFolder
from fastdg.runtime.ranks import Ranks
from fastdg.training.auto.budget import FEW_EVALUATIONS, Costs, Work, fit_into
from fastdg.training.auto.for_data import balance_keys, batch_per_domain, split_keys
from fastdg.training.auto.timing import measure_costs

log = logging.getLogger(__name__)

SMALL, BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
BASE_COSTS = 4  # times as much as SMALL, at the most
TUNED_SHARE = 1 / 3  # of the blocks or stages
PLANNED_SHARE = 0.88  # of train.minutes. The rest is for starting Python, and for a device that slows down


def choose(config: Config, index: Index, folder: RunFolder, ranks: Ranks) -> tuple[Config, Split]:
    """It looks at the source domains alone. A run that is resumed keeps what it chose, on whichever device."""
    deadline = time.monotonic() + 60 * PLANNED_SHARE * (config.train.minutes or math.inf)
    keys = config.unsized
    if earlier := ranks.from_first(lambda: folder.earlier_choices(config)):
        config, expected = with_keys(config, earlier), None
        split = split_index(index, config.data, config.seed)
    else:
        config = _with_split(config, index, ranks)
        split = split_index(index, config.data, config.seed)
        config = _where_auto(config, {"data.batch_per_domain": batch_per_domain(config, split, ranks)})
        config = _where_auto(config, balance_keys(config, split))
        if init := config.model.init:
            config = _where_auto(config, {"model.name": ranks.from_first(lambda: stored_name(init))})
        config, expected = _model_and_length(config, index, split, ranks, deadline)
    config.chosen = keys
    _say(config, "chose earlier" if earlier else "chose", expected)
    return config, split


def _with_split(config: Config, index: Index, ranks: Ranks) -> Config:
    keys = split_keys(index, config) | {"data.added": None}
    if init := config.model.init:
        keys |= ranks.from_first(lambda: keys_that_keep_the_split(init, index, _where_auto(config, keys)))
    return _where_auto(config, keys)


def _model_and_length(
    config: Config, index: Index, split: Split, ranks: Ranks, deadline: float
) -> tuple[Config, float | None]:
    """Also gives the seconds that the run is expected to take, if it has a time budget."""
    best = _with_model(config, SMALL)
    wanted = _wanted_work(best, split)
    if config.train.minutes is None:
        return _with_work(best, wanted, split), None

    def seconds_left() -> float:
        return ranks.from_first(lambda: deadline - time.monotonic())

    def costs_of(candidate: Config) -> Costs:
        nonlocal deadline
        costs = measure_costs(_with_work(candidate, wanted, split), index, split, ranks)
        deadline += costs.compiling
        return costs

    costs = costs_of(best)
    if "model.name" in config.unsized and BASE_COSTS * costs.of(wanted) <= seconds_left():
        larger = _with_model(config, BASE)
        try:
            best, costs = larger, costs_of(larger)
        except RuntimeError as error:
            if ranks.count > 1 or not is_out_of_memory(error):  # the other ranks would be left waiting
                raise
            log.info("%s does not fit into this device's memory", BASE)

    work = fit_into(seconds_left(), wanted, costs, config.unsized, len(split.classes))
    if wanted.steps and not work.steps:
        log.warning("train.minutes=%g leaves time only for the probe. Raise it to tune too", config.train.minutes)
    return _with_work(best, work, split), costs.of(work)


def _with_model(config: Config, name: str) -> Config:
    config = _where_auto(config, {"model.name": name})
    if "model.tune" in config.unsized:
        model = config.model
        stages = create_backbone(model.name, False, config.data.image_size).stages
        has_part_to_keep = stages and has_pretrained_weights(model)
        tune = f"last:{math.ceil(TUNED_SHARE * len(stages))}" if has_part_to_keep else "all"
        config = with_keys(config, {"model.tune": tune})
    scale = 1 if config.model.tune == "head" else config.optim.backbone_lr_scale or 1
    return _where_auto(config, {"optim.lr": suited_rate(config.model) / scale})


def _wanted_work(config: Config, split: Split) -> Work:
    """What the run would do if it had all the time that it could use."""
    sizes = [len(rows) for rows in split.train.values()]
    steps = config.train.steps
    if "train.steps" in config.unsized:
        is_probe_alone = config.probe.enabled and config.model.tune == "head"
        steps = 0 if is_probe_alone else steps_for(config, sizes)
    every = None if "train.eval_every" in config.unsized else config.train.eval_every
    probed = min(sum(sizes), config.probe.images or sum(sizes)) if config.probe.enabled else 0
    has_few = config.train.minutes is not None and not config.swad.enabled  # SWAD follows the validation loss
    return Work(steps, every, probed, FEW_EVALUATIONS if has_few else EVALUATIONS)


def _with_work(config: Config, work: Work, split: Split) -> Config:
    probes_all = work.probed in (0, sum(map(len, split.train.values())))
    keys: Settings = {"probe.images": None if probes_all else work.probed}
    keys["train.eval_every"] = max(1, math.ceil(work.steps / work.auto_evaluations))
    return with_steps(_where_auto(config, keys), work.steps)


def _where_auto(config: Config, keys: Settings) -> Config:
    return with_keys(config, {key: value for key, value in keys.items() if key in config.unsized})


def _say(config: Config, verb: str, seconds: float | None) -> None:
    keys = flatten(asdict(config))
    keys["data.added"] = ",".join(config.data.added or ())
    shown = [f"{key}={'null' if keys[key] is None else keys[key]}" for key in config.chosen if not config.ignores(key)]
    log.info("auto %s: %s", verb, " ".join(shown))
    published = published_as(config.model)
    if published and published.license:
        log.info("the licence of the weights of %s is %s", config.model.name, published.license)
    if seconds is None or config.train.minutes is None:
        return
    besides = "downloading, compiling and measuring on a target"
    log.info("this should take about %.1f more minutes, apart from any %s", seconds / 60, besides)
    if seconds > 60 * config.train.minutes:
        log.warning("that is more than train.minutes=%g, and no key that is auto can shorten it", config.train.minutes)
