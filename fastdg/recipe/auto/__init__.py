"""Gives a value to each key that is `auto`. Only the sources have a say, and a run that is resumed keeps its values."""

import logging
import math
import time
from dataclasses import asdict

from fastdg.config import Config
from fastdg.config.checks import flatten
from fastdg.config.presets import Settings
from fastdg.config.sizing import (
    FROM_SOURCES,
    INHERITED,
    RANGE_KEY,
    SET_WHERE_NULL,
    is_left_to_the_run,
    sized_for,
    where_auto,
    with_keys,
    with_steps,
)
from fastdg.config.spelling import as_argument, spelled
from fastdg.data.copies.memory import Memory
from fastdg.data.depth import PixelRange
from fastdg.data.index import Index
from fastdg.data.pixels import range_for
from fastdg.data.split import Split, source_domains, split_index, training_sizes
from fastdg.models.backbones import published_as
from fastdg.models.needs import suited_name, suited_size
from fastdg.recipe.auto.augmentation import augmentation_keys
from fastdg.recipe.auto.for_data import balance_keys, batch_per_domain, split_keys
from fastdg.recipe.auto.for_device import model_and_length, with_backbone_rate
from fastdg.recipe.auto.pace import Pace
from fastdg.recipe.bank import Bank
from fastdg.run import ModelCard
from fastdg.run.run_folder import Begun
from fastdg.runtime.ranks import Ranks

log = logging.getLogger(__name__)

# Of train.minutes. The rest is for starting Python and for saving the model, which take as long in a short run.
PLANNED_SHARE, LEAST_SHARE = 0.96, 0.9
ENDS = 15  # seconds for those two


def before_the_data(config: Config, begun: Begun | None) -> Config:
    """Takes over what a begun run chose, and fits the architecture and the size to the weights."""
    if begun and config.former and config.former.items() <= begun.keys.items():
        kept = " ".join(as_argument(key, value) for key, value in config.former.items())
        log.info("this run began with other defaults than today's, and keeps them: %s", kept)
        config = with_keys(config, config.former)
    asked, earlier, is_left = config.unsized, begun.choices if begun else {}, is_left_to_the_run(config)
    chosen = tuple(key for key in asked if is_left or key in FROM_SOURCES)
    config = with_keys(config, {key: earlier[key] for key in chosen if key in earlier})
    for key in SET_WHERE_NULL:
        if key in earlier and flatten(asdict(config))[key] is None:
            config, chosen = with_keys(config, {key: earlier[key]}), (*chosen, key)
    config.chosen = chosen or config.chosen
    if init := config.model.init:
        config = where_auto(config, {"model.name": ModelCard.read(init).name})

    keys = flatten(asdict(config))
    for key, value in _for_the_weights(config, begun, inherits="data.copies" in asked).items():
        if value != keys[key] and not (begun and begun.keys[key] == keys[key]):
            log.info("the weights need %s=%s, in place of %s", key, spelled(key, value), spelled(key, keys[key]))
            config = with_keys(config, {key: value})
    return config


def _for_the_weights(config: Config, begun: Begun | None, inherits: bool) -> Settings:
    """With `inherits`, a run that goes on from a model sees its images as that one does, unless the user says how."""
    earlier = ModelCard.read(config.model.init).keys if config.model.init and inherits else {}
    keys: Settings = {key: earlier[key] for key in INHERITED if key in earlier and key not in config.given}
    size = earlier["data.image_size"] if "data.image_size" in keys else config.data.image_size
    if "model.name" in config.unsized:
        return keys
    name = config.model.name if begun and begun.keys["model.name"] == config.model.name else suited_name(config.model)
    return keys | {"model.name": name, "data.image_size": suited_size(name, size)}


def pixel_range_for(config: Config, index: Index) -> PixelRange:
    """A run that goes on from a model reads deep images as that one does."""
    if config.data.pixel_range or index.plain:
        return config.data.pixel_range
    inherited = ModelCard.read(config.model.init).keys.get(RANGE_KEY) if config.model.init else None
    return inherited or range_for(index, index.rows_of(source_domains(index, config.data)))


def settle(
    config: Config, index: Index, memory: Memory | None, begun: Begun | None, ranks: Ranks, bank: Bank | None = None
) -> tuple[Config, Split, Pace]:
    """`memory` is that of the model that the run starts from."""
    budget = 60 * (config.train.minutes or math.inf)
    deadline = time.monotonic() + min(PLANNED_SHARE * budget, max(LEAST_SHARE * budget, budget - ENDS))
    is_left, pace = is_left_to_the_run(config), Pace()
    if config.train.minutes and not config.chosen:
        log.info("train.minutes has no effect, since no key is auto")
    config = where_auto(config, split_keys(index, config, ranks))
    record = begun.split if begun else bank.card.split if bank else None
    split = ranks.from_first(lambda: split_index(index, config.data, config.seed, memory, record))
    if is_left:
        config = where_auto(config, {"data.batch_per_domain": batch_per_domain(config, split, ranks)})
        config = where_auto(config, balance_keys(config, split))
    elif "train.steps" in config.unsized:
        sizes = training_sizes(index, config.data, config.seed) if split.record else [*map(len, split.train.values())]
        unsized, config = config.unsized, sized_for(config, sizes)
        log.info("sized for this data: %s", _shown(config, [key for key in unsized if key not in config.chosen]))
    config = where_auto(config, ranks.from_first(lambda: augmentation_keys(config, index, split)))
    if bank and not begun:
        config = where_auto(config, {"distill.answers": bank.fill(config, split, deadline)})
    config = where_auto(config, {"distill.answers": config.distill.answers})
    if is_left:
        config, pace = model_and_length(config, index, split, ranks, deadline)
    config = with_steps(with_backbone_rate(config), config.train.steps)
    if config.chosen:
        log.info("auto %s: %s", "chose earlier" if begun else "chose", _shown(config, list(config.chosen)))
        _say_more(config, pace)
    # Retraining repeats a first run, whose plan therefore has to stay.
    return config, split, Pace() if config.train.retrain else pace


def _shown(config: Config, names: list[str]) -> str:
    keys = flatten(asdict(config))
    values = {key: ",".join(map(str, each)) if isinstance(each, list) else each for key, each in keys.items()}
    return " ".join(f"{key}={spelled(key, values[key])}" for key in names if not config.ignores(key))


def _say_more(config: Config, pace: Pace) -> None:
    published = published_as(config.model)
    if published and published.license:
        log.info("the licence of the weights of %s is %s", config.model.name, published.license)
    if pace.end == math.inf or config.train.minutes is None:
        return
    seconds, besides = pace.expected_seconds, "downloading, compiling and measuring on a target"
    if_tuned = f" (up to {config.train.minutes:g} if it tunes)" if pace.decides_at and config.train.steps else ""
    log.info("this should take about %.1f more minutes%s, apart from any %s", seconds / 60, if_tuned, besides)
    if seconds > 60 * config.train.minutes:
        log.warning("that is more than train.minutes=%g, and no key that is auto can shorten it", config.train.minutes)
