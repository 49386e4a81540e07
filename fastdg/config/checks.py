"""Turns dotted settings into a `Config`, or into a message that names the key and what it may be."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import Field, asdict, fields, is_dataclass, make_dataclass
from functools import cache, reduce
from typing import Any, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fastdg.common.errors import UserError, did_you_mean, suggest
from fastdg.common.likeness import meant_by
from fastdg.config.declared import BASELINES
from fastdg.config.names import NULL, checked_names
from fastdg.config.needs import check_methods
from fastdg.config.presets import DOMAINBED, Settings
from fastdg.config.schema import Config, DataConfig, Size, as_shape
from fastdg.config.sizing import AUTO, AUTO_KEYS, RANGE_KEY, is_left_to_the_run, with_steps
from fastdg.config.spelling import spelled
from fastdg.config.tuning import parse_tuning

TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def _leaves(schema: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    for item in fields(schema):
        if is_dataclass(item.type):
            yield from _leaves(item.type, f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, item


KEYS = dict(_leaves(Config))
NAME_KEYS = {key for key, item in KEYS.items() if {list[str], dict[str, str]} & set(get_args(item.type))}
TEXT_KEYS = NAME_KEYS | {key for key, item in KEYS.items() if item.type in (str, str | None)}
MAPPING_KEYS = {key for key, item in KEYS.items() if dict[str, str] in get_args(item.type)}
SIZE_KEY = "data.image_size"
RETIRED = {"train.reuse_scoring"}  # keys that only stored runs still have
COLUMN_ROLES = ("path", "label", "domain", "split", "group", "present")
PART_NAMES = ("train", "val", "test", NULL)
MOST_PIXELS = 2**31  # in one domain's share of a batch


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    """{"optim": {"lr": 1}} -> {"optim.lr": 1}"""
    flat: Settings = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= flatten(value, f"{key}.") if isinstance(value, Mapping) and key not in NAME_KEYS else {key: value}
    return flat


def whole_key(key: str) -> str:
    """objective.options for objective.options.weight. Any key but a mapping's entry is whole already."""
    return next((mapping for mapping in MAPPING_KEYS if key.startswith(f"{mapping}.")), key)


def value_of(keys: Mapping[str, Any], key: str) -> Any:
    """`key` may be a mapping's entry. None if it is not there."""
    mapping = whole_key(key)
    return keys.get(key) if mapping == key else (keys.get(mapping) or {}).get(key.removeprefix(f"{mapping}."))


def types_of(key: str) -> tuple[Any, ...]:
    if key in RETIRED:
        raise UserError(f"{key} had no effect, and no longer exists. Remove it.")
    if key not in KEYS:
        raise UserError(f"unknown key '{key}'. {_meant_by_key(key)}")
    return get_args(KEYS[key].type) or (KEYS[key].type,)


def _meant_by_key(key: str) -> str:
    """`lr=…` or `train.lr=…` means the key that ends so, and `optim=…` or `optim.x=…` one of that section's."""
    section, name = key.split(".")[0], key.split(".")[-1]
    in_section = [known for known in KEYS if known.startswith(f"{section}.")]
    if key == section and in_section:
        return f"Its keys are: {', '.join(in_section)}."
    with_word = [known for known in in_section if name in known.split(".")[-1].split("_")]
    ending_so = [known for known in KEYS if known.split(".")[-1] == name and section not in BASELINES]
    usual = [known for known in ending_so if known.split(".")[0] not in BASELINES] or ending_so
    if in_section:
        return did_you_mean(with_word or (usual if len(usual) == 1 else [])) or suggest(key, in_section)
    if usual:
        return did_you_mean((section != name and meant_by(key, ending_so)) or usual)
    return did_you_mean(meant_by(key, list(KEYS))) or "docs/config.md lists the keys."


@cache
def _holder_for(kind: Any) -> type:
    return make_dataclass("Holder", [("value", kind)])


def checked(key: str, value: object) -> Any:
    """`value` as the type of `key`, if it is allowed there."""
    types = types_of(key)
    if key in AUTO_KEYS and value == AUTO:
        return AUTO
    if key in NAME_KEYS:
        return None if value is None else checked_names(key, value, types)
    if key == RANGE_KEY:
        return None if value in (None, AUTO) else _checked_range(value)
    if key == "method" and str(value).partition(":")[0] == DOMAINBED:
        if not re.fullmatch(rf"{DOMAINBED}:(.+:)?\w+", str(value)):
            raise UserError(f"method={value} names no class. Write {DOMAINBED}:NAME, or {DOMAINBED}:MODULE:CLASS.")
        return value
    if key == SIZE_KEY and isinstance(value, list):
        return _checked_rectangle(value)
    typed = checked_as(key, value, int if key == SIZE_KEY else KEYS[key].type, KEYS[key].metadata)
    if key == "model.tune":
        parse_tuning(typed)
    if typed == "":
        raise UserError(f"{key} is empty. Give it a value{', or null' if type(None) in types else ''}.")
    return typed


def checked_as(key: str, value: object, kind: Any, limits: Mapping[str, Any]) -> Any:
    typed = _typed(key, value, kind)
    if "choices" in limits and typed not in limits["choices"]:
        choices = (spelled(key, choice) for choice in limits["choices"])
        more = f" For one of DomainBed's algorithms, write {DOMAINBED}:NAME." if key == "method" else ""
        raise UserError(f"unknown {key} '{typed}'. {suggest(str(typed), choices)}{more}")
    if "range" in limits and typed is not None:
        wording, holds = limits["range"]
        if not (-math.inf < typed < math.inf and holds(typed)):
            raise UserError(f"{key}={value} is out of range: it must be {wording}.")
    return typed


def _typed(key: str, value: object, kind: Any) -> Any:
    types = get_args(kind) or (kind,)
    if str in types and isinstance(value, str):
        return value  # as it is. OmegaConf would take a ${…} in it for a reference
    holder = OmegaConf.structured(_holder_for(kind))
    try:
        OmegaConf.update(holder, "value", value)
        return holder.value
    except OmegaConfBaseException:
        allowed = [TYPE_WORDS.get(each, str(each)) for each in types]
        if key in AUTO_KEYS:
            allowed.append(AUTO)
        raise UserError(f"{key} must be {' or '.join(allowed)}, not {value!r}.") from None


def _checked_rectangle(sides: list[Any]) -> Size:
    if len(sides) != 2 or any(isinstance(side, list) for side in sides):
        raise UserError(f"{SIZE_KEY} must be a square's side, or [height,width], not {sides!r}.")
    height, width = (int(checked(SIZE_KEY, side)) for side in sides)
    return height if height == width else [height, width]


def _checked_range(value: Any) -> list[float]:
    with suppress(TypeError, ValueError, OverflowError):
        black, white = map(float, value if isinstance(value, list) else [0, value])
        if -math.inf < black < white < math.inf:
            return [black, white]
    raise UserError(f"{RANGE_KEY} must be the values of black and of white, such as [0,4095], not {value!r}.")


def build(settings: Settings) -> Config:
    config = Config()
    config.unsized = tuple(key for key in AUTO_KEYS if settings.get(key) == AUTO)
    for key in settings.keys() - config.unsized:
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, config), name, copy(settings[key]))
    if "train.steps" in config.unsized or is_left_to_the_run(config):
        return config
    return with_steps(config, config.train.steps) if config.unsized else config


def as_given(config: Config) -> Settings:
    """Every key, with `auto` where that still waits for its value."""
    return flatten(asdict(config)) | dict.fromkeys(config.unsized, AUTO)


def check_combination(config: Config) -> None:
    """Refuses settings that are each in range but cannot work together."""
    augment, sfa = config.augment, config.sfa
    _check_data(config.data)
    _check_tuning(config)
    _check_labels(config)
    _check_distilling(config)
    check_methods(config)
    if augment.quarter_turns and len(set(as_shape(config.data.image_size))) > 1:
        raise UserError(
            "augment.quarter_turns needs a square data.image_size. Make it square, or set that key to false."
        )
    if config.dcaug.reward != "none" and augment.policy == "none":
        raise UserError(
            f"dcaug.reward={config.dcaug.reward} chooses between two views, but augment.policy=none makes only one. "
            "Set augment.policy=trivial, or start from method=dcaug_label."
        )
    if augment.policy in ("randaugment", "autoaugment") and augment.space == "wider":
        raise UserError(
            f"augment.policy={augment.policy} needs a space with magnitude steps, and the wider one is continuous. "
            "Set augment.space=default or wide."
        )
    if config.objective.is_own and not {":", "."} & set(config.objective.name):
        raise UserError(
            f"unknown objective.name '{config.objective.name}'. {suggest(config.objective.name, ['erm', *BASELINES])} "
            "Name your own as FILE.py:Class or package.module:Class."
        )
    if sfa.enabled and not (sfa.alpha or sfa.beta or sfa.adaptive):
        raise UserError("SFA has no noise term left. Set sfa.alpha, sfa.beta or sfa.adaptive, or sfa.enabled=false.")


def _check_labels(config: Config) -> None:
    select_by = config.train.select_by
    if not config.data.multilabel:
        if select_by == "mean_average_precision":
            raise UserError(f"train.select_by={select_by} is for data.multilabel=true. Try balanced_accuracy.")
        return
    if select_by in ("balanced_accuracy", "present_macro_f1", "worst_region"):
        raise UserError(
            f"train.select_by={select_by} needs one class for each image, and data.multilabel=true allows any number. "
            "Select by mean_average_precision or macro_f1."
        )


def _check_distilling(config: Config) -> None:
    """A step has the teacher's answers in place of labels and domains."""
    if not config.distill.teacher:
        if config.distill.unlabelled:
            raise UserError("distill.unlabelled needs a distill.teacher to label those images.")
        return
    at_odds = {
        f"objective.name={config.objective.name}": config.objective.name != "erm",
        f"dcaug.reward={config.dcaug.reward}": config.dcaug.reward != "none",
        "sfa.enabled=true": config.sfa.enabled,
        "hooks.loss": config.hooks.loss,
        "probe.enabled=true": config.probe.enabled,
        "model.init": config.model.init,
        "train.retrain=true": config.train.retrain,
        "data.sampling=domains": config.data.sampling == "domains",
    }
    if odd := [name for name, is_set in at_odds.items() if is_set]:
        raise UserError(f"a student learns from its teacher's answers alone, so it cannot have {odd[0]}.")


def _check_tuning(config: Config) -> None:
    if config.model.init and isinstance(config.model.pretrained, str):
        raise UserError("model.init and model.pretrained each name the weights to start from. Keep one.")
    if config.model.head == "text":
        _check_text_head(config)
    if "CLASS" not in config.model.prompt and (config.model.head == "text" or "model.head" in config.unsized):
        raise UserError(f"model.prompt={config.model.prompt} needs the word CLASS where the class's name goes.")
    if not (config.train.steps or config.probe.enabled or config.model.head == "text"):
        raise UserError("train.steps=0 trains nothing. Raise it, or set probe.enabled=true for a linear probe alone.")
    if "model.name" in config.unsized and config.model.pretrained is not True and not config.model.init:
        raise UserError(f"model.pretrained={config.model.pretrained} needs a model.name, which is auto here. Name one.")
    if "optim.lr" in config.unsized and config.optim.name == "sgd":
        raise UserError("optim.lr=auto knows only Adam's rates. Give optim.name=sgd a rate of its own.")


def _check_text_head(config: Config) -> None:
    model = config.model
    if model.pretrained is not True or model.init or model.backbones > 1 or model.standardize:
        raise UserError(
            "model.head=text fits only the backbone as it was published. Set model.pretrained=true, model.init=null, "
            "model.backbones=1 and model.standardize=false."
        )


def _check_data(data: DataConfig) -> None:
    if both := [name for name in data.targets if name in (data.sources or ())]:
        raise UserError(f"'{both[0]}' is in data.sources and is a data.target. A target must not be trained on.")
    if unknown := [role for role in data.columns or () if role not in COLUMN_ROLES]:
        raise UserError(f"unknown key 'data.columns.{unknown[0]}'. {suggest(unknown[0], COLUMN_ROLES)}")
    for name, part in (data.parts or {}).items():
        if part not in PART_NAMES:
            raise UserError(f"data.parts.{name}={part} names no part. {suggest(part, PART_NAMES)}")
    if data.batch_per_domain > (most := MOST_PIXELS // data.pixels_per_image):
        raise UserError(
            f"data.batch_per_domain={data.batch_per_domain} is too large. "
            f"At data.image_size={data.image_size}, the limit is {most:,}."
        )
    try:
        "".encode(data.encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"data.encoding={data.encoding} is no text encoding, as cp1252 and shift_jis are.") from None
    if data.sampling == "images" and data.domains_per_step:
        raise UserError(
            "data.sampling=images draws no domains. Set data.sampling=domains, or data.domains_per_step=null."
        )
    if not data.replacement and data.domains_per_step:
        raise UserError(
            "data.replacement=false takes every image of every source in turn, so it cannot go with "
            "data.domains_per_step. Set data.replacement=true."
        )
    if data.separator and not data.multilabel:
        raise UserError("data.separator parts the classes of one image, so it needs data.multilabel=true.")
    if data.pixel_range and data.pixels == "plain":
        raise UserError("data.pixels=plain clips deep images, so it has no data.pixel_range. Set data.pixels=viewer.")
    if data.small_domains == "drop" and not data.min_domain_size:
        raise UserError("data.small_domains=drop needs to know what is small. Set data.min_domain_size.")
    if data.group_pattern and (data.columns or {}).get("group", NULL) != NULL:
        raise UserError("data.group_pattern and data.columns.group each name the groups. Keep one.")
    try:
        re.compile(data.group_pattern or "")
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"data.group_pattern is not a regular expression: {error}.") from None
