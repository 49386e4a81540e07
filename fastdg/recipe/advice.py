"""Warnings about settings that will run, but not do what their user hopes."""

import logging

from fastdg.config import Config
from fastdg.config.sizing import FROM_STEPS
from fastdg.engine.learner import has_teacher
from fastdg.models.backbones import has_pretrained_weights
from fastdg.models.rates import RUINOUS, suited_rate
from fastdg.run.card import is_fastdg_model

log = logging.getLogger(__name__)

MOST_UNTRAINED = 0.05  # of the teacher's final weights, the share that may still be the first step's


def advise(config: Config) -> None:
    steps, decay, sfa = config.train.steps, config.teacher.decay, config.sfa
    if isinstance(file := config.model.pretrained, str) and is_fastdg_model(file):
        log.warning(
            "model.pretrained takes only the backbone, and drops the trained head. model.init=%s keeps it", file
        )
    if not steps:
        return
    if config.train.select_by != "accuracy" and "train.select_by" not in config.chosen:
        for title in {*config.addons_with("after_evaluation")} & {*config.addons_with("final")}:
            log.warning("%s follows the validation loss, so train.select_by does not choose its steps", title)
    _check_rate(config)
    untrained = decay ** (steps - 1)
    decays = (has_teacher(config, "label") or has_teacher(config, "domain")) and not config.ignores("teacher.decay")
    if decays and untrained > MOST_UNTRAINED and decay:
        log.warning(
            "train.steps=%d is too short for teacher.decay=%s: at the end, %.0f%% of the teacher is still the first "
            "step's weights. Train for longer, or set teacher.decay=%.4g",
            *(steps, decay, 100 * untrained, FROM_STEPS["teacher.decay"](steps)),
        )
    if config.train.head_warmup >= steps:
        log.warning(
            "train.head_warmup=%d covers all %d steps, so only the head trains", config.train.head_warmup, steps
        )
    if config.has("erm_plus_plus") and (first := config.keys_of("erm_plus_plus").average_from) > steps:
        log.warning("erm_plus_plus.average_from=%d is beyond the %d steps, so nothing is averaged", first, steps)
    name, warmup = config.objective.name, config.method_warmup
    if warmup >= steps:
        log.warning("%s.warmup=%d covers all %d steps, so the method never starts. Lower it", name, warmup, steps)
    if sfa.enabled and sfa.warmup >= steps:
        log.warning("sfa.warmup=%d covers all %d steps, so SFA never starts. Lower sfa.warmup", sfa.warmup, steps)
    elif sfa.enabled and sfa.adaptive and sfa.warmup + sfa.update_every > steps:
        log.warning("the run ends before sfa.update_every=%d batches have given ξ a covariance", sfa.update_every)
    if sfa.enabled and not (config.model.pretrained or config.model.init) and config.model.feature_scale is None:
        log.warning("from random weights, SFA can collapse unless the feature is normalised. Set model.feature_scale=8")


def _check_rate(config: Config) -> None:
    optim, model = config.optim, config.model
    rate, suited = optim.lr * optim.backbone_lr_scale, suited_rate(model)
    is_at_risk = has_pretrained_weights(model) and model.tune != "head" and optim.name != "sgd"
    if is_at_risk and round(rate / suited, 6) >= RUINOUS:
        log.warning(
            "the backbone's learning rate is %.3g, which is likely to destroy what %s has learned. About %.3g suits "
            "it. Set optim.lr=auto, or use the config auto",
            *(rate, model.name, suited),
        )
