"""Builds the objective that a config names: a baseline, or a user's own class."""

import inspect
import logging
from dataclasses import asdict
from typing import Any

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.methods.algorithm import Algorithm, OwnOptimizer
from fastdg.methods.baselines import BY_NAME, mixstyle
from fastdg.methods.objective import Objective, Setup, overrides
from fastdg.methods.plugins import blamed, find, typed_options
from fastdg.methods.update import CLASSIFIER

log = logging.getLogger(__name__)


def build_objective(config: Config, setup: Setup) -> Objective:
    name = config.objective.name
    if config.objective.is_own:
        objective = _own_objective(config, setup)
    else:
        objective = Objective(setup) if name == "erm" else BY_NAME[name](setup, **_keys(config, name))
        if config.objective.options:
            hint = "" if name == "erm" else f" Its own keys begin with '{name}.'."
            log.warning("objective.options is for a class of your own, and has no effect on %s.%s", name, hint)
    if isinstance(objective, Algorithm):
        _check_algorithm(objective, config)
    return objective


def _check_algorithm(algorithm: Algorithm, config: Config) -> None:
    """Refuses what its step would pass over in silence."""
    name = config.objective.name
    with blamed(f"objective.name={name}"):
        optimizers = algorithm.optimizers()
    if optimizers and type(algorithm).update is Algorithm.update:
        raise UserError(f"{name} has `optimizers` and no `update`, so they would never step.")
    for key, own in optimizers.items():
        if key == CLASSIFIER or not (isinstance(own, OwnOptimizer) and own.parameters):
            raise UserError(
                f"{name}: the optimiser '{key}' must come from `optimizer_for`, have something to train, "
                f"and have another name than '{CLASSIFIER}'."
            )
    if unused := [method for method in ("loss", "mix", "at_layer") if overrides(algorithm, method)]:
        raise UserError(f"{name} is an Algorithm, so its `{unused[0]}` would not be called. Move that into `update`.")
    in_use = {
        "sam.kind": config.sam.kind != "none",
        "miro.enabled": config.miro.enabled,
        "hooks.loss": config.hooks.loss,
    }
    if key := next((key for key, is_on in in_use.items() if is_on), ""):
        raise UserError(f"{name} takes the optimiser's steps itself, so {key} cannot act on them. Use one of the two.")


def _keys(config: Config, baseline: str) -> dict[str, Any]:
    keys = asdict(getattr(config, baseline))
    if baseline == "mixstyle" and keys["eps"] is None:
        keys["eps"] = mixstyle.EPSILON if config.augment.policy == "none" else mixstyle.EPSILON_UNDER_A_POLICY
    return keys


def _own_objective(config: Config, setup: Setup) -> Objective:
    name, options = config.objective.name, typed_options(config.objective.options)
    kind: type[Objective] = find(config, "objective.name", name, "subclass of fastdg.Objective", _is_objective)
    try:
        inspect.signature(kind).bind(setup, **options)
    except TypeError as error:
        known = ", ".join(list(inspect.signature(kind).parameters)[1:]) or "none"
        raise UserError(f"{name} cannot be built from objective.options: {error}. Its options are: {known}.") from None
    with blamed(f"objective.name={name}"):
        objective = kind(setup, **options)
    if not hasattr(objective, "training"):
        raise UserError(f"objective.name={name}: its __init__ must call super().__init__(setup).")
    return objective


def _is_objective(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Objective)
