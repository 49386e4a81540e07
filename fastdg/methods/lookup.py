"""Builds the methods that a config names: a baseline or a user's own objective, and the add-ons."""

import inspect
import logging
from dataclasses import fields, make_dataclass, replace
from typing import Any, get_type_hints

from fastdg.common.errors import UserError, suggest
from fastdg.config import Config
from fastdg.config.checks import checked_as
from fastdg.config.declared import ADDONS, BASELINES
from fastdg.config.needs import check_needs
from fastdg.config.plugins import blamed, find, typed_options
from fastdg.methods.addon import Addon
from fastdg.methods.algorithm import OwnOptimizer, has_own_update, optimizers_of
from fastdg.methods.domainbed import DomainBed
from fastdg.methods.objective import Objective, Setup, needs_of
from fastdg.methods.step import CLASSIFIER

log = logging.getLogger(__name__)


def build_addons(config: Config, setup: Setup) -> dict[str, Addon]:
    in_use = {name: addon for name, addon in ADDONS.items() if config.has(name)}
    for name, addon in in_use.items():
        setup.require(name, addon.needs.domains, addon.needs.images_per_domain)
    addons = {name: addon.load()(setup.classifier, config.keys_of(name)) for name, addon in in_use.items()}
    for built in addons.values():
        built.config = config
    return addons


def build_objective(config: Config, setup: Setup) -> Objective:
    name, setup = config.objective.name, replace(setup, config=config, hparams=config.keys_of(config.objective.name))
    if config.objective.is_domainbeds:
        return DomainBed(setup)
    if config.objective.is_own:
        kind = find(config, "objective.name", name, "subclass of fastdg.Objective", _is_objective)
    else:
        kind = BASELINES[name].load() if name in BASELINES else Objective
    needs = needs_of(kind)
    check_needs(name, needs, config)
    setup.require(name, needs.domains, needs.images_per_domain)
    if config.objective.is_own:
        return _own_objective(kind, name, setup, typed_options(config.objective.options))
    if config.objective.options:
        hint = "" if name == "erm" else f" Its own keys begin with '{name}.'."
        log.warning("objective.options is for a class of your own, and has no effect on %s.%s", name, hint)
    objective: Objective = kind(setup)
    return objective


def _own_objective(kind: type[Objective], name: str, setup: Setup, options: dict[str, Any]) -> Objective:
    """Its options are its `Keys`, or else its constructor's further parameters."""
    if isinstance(keys := getattr(kind, "Keys", None), type):
        setup, options = replace(setup, hparams=_hparams(keys, name, options)), {}
    try:
        inspect.signature(kind).bind(setup, **options)
    except TypeError as error:
        known = ", ".join(list(inspect.signature(kind).parameters)[1:]) or "none"
        raise UserError(f"{name} cannot be built from objective.options: {error}. Its options are: {known}.") from None
    with blamed(f"objective.name={name}"):
        objective = kind(setup, **options)
        optimizers = optimizers_of(objective)
    if not hasattr(objective, "training"):
        raise UserError(f"objective.name={name}: its __init__ must call super().__init__(setup).")
    if optimizers and not has_own_update(objective):
        raise UserError(f"{name} has `optimizers` and no `update`, so they would never step.")
    for key, own in optimizers.items():
        if key == CLASSIFIER or not (isinstance(own, OwnOptimizer) and own.parameters):
            raise UserError(
                f"{name}: the optimiser '{key}' must come from `optimizer_for`, have something to train, "
                f"and have another name than '{CLASSIFIER}'."
            )
    return objective


def _hparams(keys: type, name: str, options: dict[str, Any]) -> Any:
    with blamed(f"objective.name={name}"):
        types = get_type_hints(keys)
        schema = make_dataclass("Keys", [(key, kind, getattr(keys, key)) for key, kind in types.items()])
    if unknown := [key for key in options if key not in types]:
        raise UserError(f"{name} has no objective.options.{unknown[0]}. {suggest(unknown[0], types)}")
    limits = {item.name: item.metadata for item in fields(schema)}
    return schema(**{k: checked_as(f"objective.options.{k}", v, types[k], limits[k]) for k, v in options.items()})


def _is_objective(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Objective)
