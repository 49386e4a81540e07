"""The keys of a run that trains a class written for DomainBed.

Its registry's defaults win over a shipped config, and the user's keys over both. The result is all in the run's keys,
so reading a stored run needs none of DomainBed's code.
"""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fastdg.common.errors import UserError, suggest
from fastdg.config.checks import KEYS, as_given, checked
from fastdg.config.declared import ADDONS, BASELINES, SWITCHES
from fastdg.config.domainbed.code import Code, Hparams, known_code
from fastdg.config.fields import Needs
from fastdg.config.needs import check_needs
from fastdg.config.plugins import typed_options
from fastdg.config.presets import Settings
from fastdg.config.schema import SMALL_BACKBONES, Config
from fastdg.config.sizing import AUTO
from fastdg.config.spelling import COMPOSED, named

log = logging.getLogger("fastdg.config.loading")  # which `load_quietly` turns off

OPTIONS = "objective.options"
# Our keys, each with the names that it may have there. DANN calls the classifier's rate `lr_g`.
SHARED = {
    "optim.lr": ("lr", "lr_g"),
    "optim.weight_decay": ("weight_decay", "weight_decay_g"),
    "optim.beta1": ("beta1",),
    "model.dropout": ("resnet_dropout",),
    "data.batch_per_domain": ("batch_size",),
}
# Their hyperparameters for the backbone and the loader, which are ours, each with the key that does its work.
REPLACED = dict.fromkeys(["resnet18", "resnet50_augmix", "vit", "dinov2", "vit_attn_tune"], "model.name")
REPLACED |= {"pretrained": "model.pretrained", "freeze_bn": "model.freeze_bn", "vit_dropout": "model.dropout"}
REPLACED |= {"class_balanced": "data.balance", "data_augmentation": "the keys of `augment`"}

# What the class decides for itself, by the reason why no other value can take effect.
_IN_THE_STEP = [name for name, addon in ADDONS.items() if addon.defines & {"loss", "gradient"}]
DECIDED = {
    "makes its own optimisers": [key for key in KEYS if key.startswith("optim.")],
    "makes its own head": ["model.feature_scale", "model.init", "model.head", "probe.enabled"],
    "decides what trains": ["model.tune", "model.backbones", "train.head_warmup"],
    "works out its own loss": ["sfa.enabled", "hooks.loss", *(f"{n}.{SWITCHES[n].name}" for n in _IN_THE_STEP)],
    "runs its own step": ["train.precision", "train.micro_batch", "train.compile", "train.cuda_graphs"],
}
AS_IT_RUNS: Settings = {"train.precision": "fp32", "train.compile": False, "train.cuda_graphs": False}
# A stored run has these settled, and is read without DomainBed unless a command changes one.
SETTLED = {"method", "objective.name", OPTIONS, "data.sampling", "data.domains_per_step", "data.multilabel"}
SETTLED |= {key for keys in DECIDED.values() for key in keys}

DATASETS = {name.lower(): name for name in ("PACS", "VLCS", "OfficeHome", "TerraIncognita", "DomainNet")}


def keys_for(config: Config, roots: Iterable[object]) -> Settings:
    """Those that the class settles. `roots` is each data.root that the config's files name."""
    code, now, dataset = known_code(config), as_given(config), dataset_of(config, roots)
    check_needs(code.title, Needs(sampling="every_source", one_label=True), config)
    defaults, shared = code.hparams(dataset), shared_names(code)
    keys = {key: checked(key, defaults[name]) for key, name in shared.items() if name in defaults}
    keys = {key: value for key, value in keys.items() if key not in config.given}
    for why, key in ((why, key) for why, decided in DECIDED.items() for key in decided if key not in shared):
        keys[key] = AS_IT_RUNS.get(key, KEYS[key].default)
        if key in config.given and now[key] not in (keys[key], AUTO):
            raise UserError(
                f"{named(key, now[key])[0]} cannot take effect, since {code.title} {why}. "
                f"Set {named(key, keys[key])[0]}, or use one of fastdg's own methods."
            )
    replaced = {key: value for key, value in keys.items() if now[key] != value and key not in AS_IT_RUNS}
    if replaced:
        log.info("%s has its own %s", code.title, " ".join(named(*each)[0] for each in replaced.items()))
    keys |= {key: KEYS[key].default for key in _of_the_baselines(config) if key not in config.given}
    return keys | {OPTIONS: _options(code, config, dataset) or None}


def check_no_baseline_keys(config: Config) -> None:
    """Not while the config is read: a sweep may give such a key to its other methods, and leaves it out of this run."""
    if keys := _of_the_baselines(config):
        raise UserError(
            f"{keys[0]} is for fastdg's own {keys[0].partition('.')[0]}, and cannot reach {config.objective.name}. "
            f"Give its hyperparameters by DomainBed's names, as {OPTIONS}.NAME=VALUE."
        )


def dataset_of(config: Config, roots: Iterable[object] = ()) -> str:
    """The registry's name for the data. Its rates for the MNIST sets suit any small network."""
    if config.data.layout in COMPOSED or config.model.name in SMALL_BACKBONES:
        return COMPOSED.get(config.data.layout, "RotatedMNIST")
    names = [Path(str(root)).name for root in (config.data.root, *roots)]
    return next((DATASETS[key] for name in names if (key := name.lower().replace("_", "")) in DATASETS), names[0])


def shared_names(code: Code) -> dict[str, str]:
    """Those of our keys that the class reads, each with its name there."""
    read = {
        key: [name for name in names if name in code.reads or name == "batch_size"] for key, names in SHARED.items()
    }
    return {key: names[0] for key, names in read.items() if names}


def trial_keys(config: Config, dataset: str, seed: int | None) -> Hparams:
    """The registry's draws for that seed, or its defaults, by our keys."""
    code = known_code(config)
    drawn = code.hparams(dataset, seed)
    keys = {key: drawn[name] for key, name in shared_names(code).items() if name in drawn}
    if config.model.name in SMALL_BACKBONES:
        keys.pop("model.dropout", None)  # its small networks have none
    return keys | {f"{OPTIONS}.{name}": drawn[name] for name in _own_defaults(code, dataset) if name in drawn}


def hparams_for(code: Code, config: Config) -> Hparams:
    """What the class is given."""
    keys, hparams = as_given(config), code.hparams(dataset_of(config))
    hparams |= {name: False for name, key in REPLACED.items() if key == "model.name"}
    hparams |= {"freeze_bn": config.model.freeze_bn, "class_balanced": config.data.balance == "classes"}
    hparams |= {name: keys[key] for key, name in shared_names(code).items()}
    return hparams | typed_options(config.objective.options)


def as_option(value: object) -> str:
    """What `typed_options` reads back as that value."""
    return value if isinstance(value, str) and value and typed_options({"": value})[""] == value else json.dumps(value)


def _options(code: Code, config: Config, dataset: str) -> dict[str, str]:
    defaults, given = _own_defaults(code, dataset), config.objective.options or {}
    for name, value in typed_options(given).items():
        if key := _key_in_place_of(name, code):
            raise UserError(f"{OPTIONS}.{name} is not taken, since fastdg sets it. Use {key}.")
        if name not in defaults and name not in code.reads:
            raise UserError(f"{code.title} reads no hyperparameter '{name}'. {suggest(name, defaults)}".strip())
        if isinstance(default := defaults.get(name), int | float) and not isinstance(value, int | float):
            raise UserError(
                f"{OPTIONS}.{name} must be of the kind of its default, {as_option(default)}, not {value!r}."
            )
    return dict(sorted(({name: as_option(value) for name, value in defaults.items()} | given).items()))


def _own_defaults(code: Code, dataset: str) -> Hparams:
    """Of the hyperparameters that no key of ours stands for. The registry gives some to classes that ignore them."""
    own, common = {}, code.common(dataset)
    for name, value in code.hparams(dataset).items():
        if (name in code.reads or name not in common) and not _key_in_place_of(name, code):
            with suppress(TypeError):  # what no key can hold comes from the registry in each run
                as_option(value)
                own[name] = value
    return own


def _key_in_place_of(name: str, code: Code) -> str | None:
    shared = {names[0]: key for key, names in SHARED.items()} | {own: key for key, own in shared_names(code).items()}
    return (REPLACED | shared).get(name)


def _of_the_baselines(config: Config) -> list[str]:
    keys = {key: value for key, value in as_given(config).items() if key.partition(".")[0] in BASELINES}
    return [key for key, value in keys.items() if value != KEYS[key].default]
