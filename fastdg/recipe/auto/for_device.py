"""The backbone, the probe and the length that suit the device and the time."""

import logging
import math
import time

from fastdg.common.errors import is_out_of_memory
from fastdg.config import Config
from fastdg.config.declared import ADDONS
from fastdg.config.sizing import EVALUATIONS, steps_for, where_auto, with_keys, with_steps
from fastdg.data.index import Index
from fastdg.data.split import Split
from fastdg.models.backbones import SIGLIP, create_backbone, has_pretrained_weights
from fastdg.models.needs import suited_size
from fastdg.models.rates import SHARE, suited_rate, suited_scale
from fastdg.recipe.auto.budget import FEW_EVALUATIONS, FEWEST_STEPS, Costs, Work, fit_into, steps_within
from fastdg.recipe.auto.pace import Pace
from fastdg.recipe.auto.timing import measure_costs
from fastdg.runtime.ranks import Ranks

log = logging.getLogger(__name__)

STRONG, SMALL = SIGLIP, "vit_small_patch14_dinov2.lvd142m"  # the second costs a third as much
TUNED_SHARE = 1 / 3  # of the blocks or stages
VIEWS = 4
MOST_FEATURES = 120_000  # images and views in one fit, which then stays under 1 GB
ENOUGH_PER_CLASS = 100  # images. More hardly help a probe


def model_and_length(config: Config, index: Index, split: Split, ranks: Ranks, end: float) -> tuple[Config, Pace]:
    """`end` is the deadline, on the first rank's clock. The pace holds the run to it."""
    classes, auto_keys, decides = len(split.classes), config.unsized, _leaves_tuning_open(config)
    best = _with_model(config, STRONG)
    wanted, costs = _wanted_work(best, split), Costs(0, 0, 0, 0)

    def seconds_left() -> float:
        return ranks.from_first(lambda: end - time.monotonic())

    def costs_of(candidate: Config) -> Costs:
        nonlocal end
        costs = measure_costs(_with_work(candidate, wanted, split), index, split, ranks)
        end += costs.compiling
        return costs

    if config.train.minutes is not None:
        may_shrink = "model.name" in auto_keys and config.model.head != "text"
        try:
            costs = costs_of(best)
            is_too_slow = costs.of(_least_work(wanted, auto_keys, decides, classes)) > seconds_left()
        except RuntimeError as error:
            if not (may_shrink and is_out_of_memory(error)) or ranks.count > 1:  # the others would be left waiting
                raise
            is_too_slow = True
        if may_shrink and is_too_slow:
            log.info("%s needs more time or memory than this run has", STRONG)
            best = _with_model(config, SMALL)
            costs = costs_of(best)

    seconds = seconds_left()
    work = fit_into(seconds, wanted._replace(steps=0) if decides else wanted, costs, auto_keys, classes)
    decides_at = min(work.probed, ENOUGH_PER_CLASS * classes) if "probe.images" in auto_keys else work.probed
    if decides:
        # Both are the most that the run could do. Tuning passes over the validation images a second time.
        steps = steps_within(seconds - costs.once, work._replace(probed=decides_at, steps=wanted.steps), costs)
        work = work._replace(steps=steps)
    elif wanted.steps and not work.steps:
        log.warning("train.minutes=%g leaves time only for the probe. Raise it to tune too", config.train.minutes)
    pace = Pace(ranks, ranks.from_first(lambda: end), costs, work, auto_keys, decides_at if decides else None)
    return _with_work(best, work, split), pace


def _leaves_tuning_open(config: Config) -> bool:
    """Whoever names a method, a rate or what to tune wants the backbone tuned, however good its probe is."""
    names_a_method = config.method != "trivial_wider" or config.objective.name != "erm" or bool(config.hooks_in_use)
    names_a_method = names_a_method or config.dcaug.reward != "none" or any(map(config.has, ADDONS))
    asks_for_steps = config.sfa.enabled or config.teacher.final or config.train.retrain or config.train.head_warmup
    has_probe = config.probe.enabled and has_pretrained_weights(config.model)
    is_open = {"model.tune", "optim.lr", "train.steps"} <= set(config.unsized)
    return is_open and has_probe and not (names_a_method or asks_for_steps)


def _with_model(config: Config, name: str) -> Config:
    if "model.name" in config.unsized:
        if (size := suited_size(name, config.data.image_size)) != config.data.image_size:
            log.info("%s needs data.image_size=%s", name, str(size).replace(" ", ""))
        config = with_keys(config, {"model.name": name, "data.image_size": size})
    if "model.tune" in config.unsized:
        model = config.model
        stages = create_backbone(model.name, False, config.data.image_size).stages
        has_part_to_keep = stages and has_pretrained_weights(model)
        tune = f"last:{math.ceil(TUNED_SHARE * len(stages))}" if has_part_to_keep else "all"
        config = with_keys(config, {"model.tune": tune})
    config = with_backbone_rate(config)
    scale = 1 if config.model.tune == "head" else config.optim.backbone_lr_scale or 1
    return where_auto(config, {"optim.lr": suited_rate(config.model) / scale, "model.head": "linear"})


def with_backbone_rate(config: Config) -> Config:
    if "optim.backbone_lr_scale" not in config.unsized:
        return config
    scale = SHARE if "optim.lr" in config.unsized else suited_scale(config.model, config.optim.lr)
    return with_keys(config, {"optim.backbone_lr_scale": scale})


def _takes_steps(config: Config) -> bool:
    if "train.steps" in config.unsized:
        return not (config.probe.enabled and config.model.tune == "head")
    return bool(config.train.steps)


def _wanted_views(config: Config) -> int:
    """`model.tune=head` is the plain linear probe that papers compare with."""
    if "probe.views" in config.unsized:
        return VIEWS * (config.probe.enabled and config.model.tune != "head" and has_pretrained_weights(config.model))
    return config.probe.views * config.probe.enabled


def augments(config: Config) -> bool:
    return _takes_steps(config) or bool(_wanted_views(config))


def _wanted_work(config: Config, split: Split) -> Work:
    """What the run would do if it had all the time that it could use."""
    sizes = [len(rows) for rows in split.train.values()]
    passed = [config.distill.answers] if config.distill.teacher else sizes
    steps = steps_for(config, passed) * _takes_steps(config) if "train.steps" in config.unsized else config.train.steps
    every = None if "train.eval_every" in config.unsized else config.train.eval_every
    probed = min(sum(sizes), config.probe.images or sum(sizes)) if config.probe.enabled else 0
    has_few = config.train.minutes is not None and not config.addons_with("after_evaluation")
    work = Work(steps, every, probed, _wanted_views(config), FEW_EVALUATIONS if has_few else EVALUATIONS)
    return work.with_probe_of(MOST_FEATURES, config.unsized, len(split.classes))


def _least_work(wanted: Work, auto_keys: tuple[str, ...], decides: bool, classes: int) -> Work:
    """With less, the run is better off with a smaller backbone."""
    steps = min(wanted.steps, 0 if decides else FEWEST_STEPS) if "train.steps" in auto_keys else wanted.steps
    return wanted.with_probe_of(0, auto_keys, classes)._replace(steps=steps)


def _with_work(config: Config, work: Work, split: Split) -> Config:
    keys = work.keys(images=sum(map(len, split.train.values())))
    return with_steps(where_auto(config, keys), work.steps)
