"""What makes a run another run: its keys. `images.py` does the same for its data."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastdg.config.checks import KEYS, build
from fastdg.config.plugin_files import versions_of
from fastdg.config.schema import Config
from fastdg.config.sizing import AUTO, SET_WHERE_NULL

# These say where and how fast a run computes, not what. A resumed job may need others, on another node.
MAY_CHANGE = frozenset(
    {"out", "data.root", "data.backend", "data.threads", "data.cache_gb", "data.resident"}
    | {"data.layout", "data.encoding", "data.strict", "data.bad_limit", "data.min_overlap", "data.odd_classes"}
    | {"train.steps", "train.checkpoint_every", "train.micro_batch", "train.profile", "train.tensorboard"}
    | {"train.device", "train.compile", "train.cuda_graphs", "train.wandb", "hooks.callbacks"}
)

# Runs that differ in these keys are separate experiments, so validation never chooses between them.
ROW_KEYS = ["model.name", "model.pretrained", "model.tune", "model.head", "probe.enabled", "train.minutes"]
ROW_KEYS += ["data.image_size", "data.sources", "data.split", "data.copies", "data.holdout"]
ROW_KEYS += ["data.pixels", "data.pixel_range", "data.rename", "data.columns", "data.parts", "data.legend"]
ROW_KEYS += ["data.group_pattern", "data.min_domain_size", "data.small_domains", "data.uncertain"]
ROW_KEYS += ["data.fit", "data.multilabel", "data.separator", "model.init", "train.select_by", "train.full_weight_at"]
ROW_KEYS += ["distill.teacher", "distill.unlabelled"]
NO_SETTING = (MAY_CHANGE - {"train.steps"}) | {"seed", "data.target", "train.log_every", "train.record_target"}
SAVING_KEYS = ("teacher.final", "wise.alpha")  # they only say which weights a run saves


def edited_plugins(stored: Mapping[str, Any], config: Config) -> list[str]:
    """`stored` is a result or a checkpoint's values."""
    before = stored["plugins"]
    return [source for source, now in (versions_of(config) if before else {}).items() if before.get(source, now) != now]


def as_asked(chosen: Iterable[str]) -> dict[str, Any]:
    """What a command says where its run has chosen these keys."""
    return {key: None if key in SET_WHERE_NULL else AUTO for key in chosen}


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """In words. `old` has every key. One that neither run uses is no difference."""
    changed = [key for key in new if key not in MAY_CHANGE and old[key] != new[key]]
    configs = [_built(old), _built(new)] if changed else []
    changed = [key for key in changed if not all(config.ignores(key) for config in configs)]
    return "; ".join(f"{key}={old[key]} there, {new[key]} here" for key in changed)


def in_effect(keys: Mapping[str, Any]) -> dict[str, Any]:
    config = _built(keys)
    return {key: value for key, value in keys.items() if not config.ignores(key)}


def setting_of(used: Mapping[str, Any]) -> str:
    """From the keys in effect. It is the same in runs that differ only in their seed, target or machine."""
    return repr(sorted((key, repr(value)) for key, value in used.items() if key not in NO_SETTING))


def training_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Runs that agree in these train the same weights, if their sources then have the same images."""
    has_own_sources = keys["data.sources"] and not keys["train.record_target"]
    apart = {*SAVING_KEYS, "out", "method", *["data.target"] * bool(has_own_sources)}
    return {key: value for key, value in in_effect({**keys, "teacher.final": True}).items() if key not in apart}


def _built(keys: Mapping[str, Any]) -> Config:
    return build({key: value for key, value in keys.items() if key in KEYS})
