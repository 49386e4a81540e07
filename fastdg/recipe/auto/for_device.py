"""The backbone and the length that suit the device and the time."""

import logging
import math
import time

from fastdg.common.errors import is_out_of_memory
from fastdg.config import Config
from fastdg.config.presets import Settings
from fastdg.config.sizing import EVALUATIONS, steps_for, where_auto, with_keys, with_steps
from fastdg.data.index import Index
from fastdg.data.split import Split
from fastdg.models.backbones import create_backbone, has_pretrained_weights
from fastdg.models.rates import SHARE, suited_rate, suited_scale
from fastdg.recipe.auto.budget import FEW_EVALUATIONS, Costs, Work, fit_into
from fastdg.recipe.auto.timing import measure_costs
from fastdg.runtime.ranks import Ranks

log = logging.getLogger(__name__)

SMALL, BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
BASE_COSTS = 4  # times as much as SMALL, at the most
TUNED_SHARE = 1 / 3  # of the blocks or stages


def model_and_length(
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
    config = where_auto(config, {"model.name": name})
    if "model.tune" in config.unsized:
        model = config.model
        stages = create_backbone(model.name, False, config.data.image_size).stages
        has_part_to_keep = stages and has_pretrained_weights(model)
        tune = f"last:{math.ceil(TUNED_SHARE * len(stages))}" if has_part_to_keep else "all"
        config = with_keys(config, {"model.tune": tune})
    config = with_backbone_rate(config)
    scale = 1 if config.model.tune == "head" else config.optim.backbone_lr_scale or 1
    return where_auto(config, {"optim.lr": suited_rate(config.model) / scale})


def with_backbone_rate(config: Config) -> Config:
    if "optim.backbone_lr_scale" not in config.unsized:
        return config
    scale = SHARE if "optim.lr" in config.unsized else suited_scale(config.model, config.optim.lr)
    return with_keys(config, {"optim.backbone_lr_scale": scale})


def is_probe_alone(config: Config) -> bool:
    if "train.steps" in config.unsized:
        return config.probe.enabled and config.model.tune == "head"
    return not config.train.steps


def _wanted_work(config: Config, split: Split) -> Work:
    """What the run would do if it had all the time that it could use."""
    sizes = [len(rows) for rows in split.train.values()]
    steps = config.train.steps
    if "train.steps" in config.unsized:
        steps = 0 if is_probe_alone(config) else steps_for(config, sizes)
    every = None if "train.eval_every" in config.unsized else config.train.eval_every
    probed = min(sum(sizes), config.probe.images or sum(sizes)) if config.probe.enabled else 0
    has_few = config.train.minutes is not None and not config.addons_with("after_evaluation")
    return Work(steps, every, probed, FEW_EVALUATIONS if has_few else EVALUATIONS)


def _with_work(config: Config, work: Work, split: Split) -> Config:
    probes_all = work.probed in (0, sum(map(len, split.train.values())))
    keys: Settings = {"probe.images": None if probes_all else work.probed}
    keys["train.eval_every"] = max(1, math.ceil(work.steps / work.auto_evaluations))
    return with_steps(where_auto(config, keys), work.steps)
