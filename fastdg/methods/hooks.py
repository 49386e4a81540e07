"""A user's own operations, reward and loss on both views. docs/extending.md has an example of each."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from fastdg.augment.operations import OPERATIONS, Function
from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.config.plugin_files import split_name
from fastdg.config.plugins import blamed, find, typed_options
from fastdg.methods.dcaug import Reward, Scores
from fastdg.methods.objective import named_terms

log = logging.getLogger(__name__)

Model = Callable[[Tensor], Tensor]
ViewLoss = Callable[[Tensor, Tensor, Tensor, Model, Model], dict[str, Tensor]]

ARGUMENTS = {
    "hooks.operations": ("images", "magnitudes"),
    "hooks.reward": ("student", "teacher", "lam"),
    "hooks.loss": ("weak", "wider", "labels", "student", "teacher"),
}
NEEDS = {
    "hooks.operations": "augment.policy=trivial or randaugment, which draw from the pool",
    "hooks.reward": "a DCAug method, such as method=teach_dcaug",
    "hooks.options": "an operation, a reward or a loss to give them to",
}


@dataclass(frozen=True)
class Hooks:
    operations: dict[str, Function] = field(default_factory=dict)
    reward: Reward | None = None
    loss: ViewLoss | None = None


@dataclass(frozen=True)
class _Hook:
    setting: str  # such as hooks.reward=mine.py:margin
    call: Callable[..., Any]
    options: set[str]  # those that it can take


def load_hooks(config: Config) -> Hooks:
    for key, needs in NEEDS.items():
        if getattr(config.hooks, key.removeprefix("hooks.")) and config.ignores(key):
            log.warning("%s has no effect on this run: it needs %s", key, needs)
    options = typed_options(config.hooks.options)
    operations: dict[str, Function] = {}
    reward: Reward | None = None
    loss: ViewLoss | None = None
    known: set[str] = set()
    for key, name in config.hooks_in_use:
        hook = _load(config, key, name, options)
        known |= hook.options
        if key == "hooks.operations":
            _, short_name = split_name(name)
            if short_name in (*OPERATIONS, *operations):
                raise UserError(f"{hook.setting}: there is already an operation called {short_name}. Rename yours.")
            operations[short_name] = partial(_operation, hook)
        elif key == "hooks.reward":
            reward = partial(_reward, hook)
        else:
            loss = partial(_loss, hook)
    if config.hooks_in_use and (unknown := sorted(options.keys() - known)):
        raise UserError(f"no hook takes hooks.options.{unknown[0]}. They take: {', '.join(sorted(known)) or 'none'}.")
    if loss and config.augment.policy == "none":
        log.warning("with augment.policy=none, hooks.loss gets the weak view twice. method=trivial_wider has both")
    return Hooks(operations, reward, loss)


def _load(config: Config, key: str, name: str, options: dict[str, Any]) -> _Hook:
    """A function's options are its further parameters, and a class's are its constructor's."""
    found = find(config, key, name, "function or class", callable)
    setting, arguments = f"{key}={name}", ARGUMENTS[key]
    with blamed(setting):
        parameters = list(inspect.signature(found).parameters)
        takes = set(parameters if isinstance(found, type) else parameters[len(arguments) :])
        given = {option: value for option, value in options.items() if option in takes}
        call = found(**given) if isinstance(found, type) else partial(found, **given)
    try:
        inspect.signature(call).bind(*arguments)
    except TypeError as error:
        raise UserError(f"{setting} must take ({', '.join(arguments)}), and does not: {error}.") from None
    if isinstance(call, nn.Module) and list(call.parameters()):
        raise UserError(f"{setting} has parameters, and a hook's are not trained. Write a fastdg.Objective instead.")
    return _Hook(setting, call, takes)


def _operation(hook: _Hook, images: Tensor, parameters: Tensor) -> Tensor:
    result = hook.call(images, parameters[:, 0])
    if not (isinstance(result, Tensor) and (result.dtype, result.shape) == (images.dtype, images.shape)):
        raise UserError(f"{hook.setting} must give images like those it gets, {_kind(images)}, not {_kind(result)}.")
    return result


def _reward(hook: _Hook, student: Scores, teacher: Scores, lam: float) -> Tensor:
    result, shape = hook.call(student, teacher, lam), [2, len(student.labels)]
    if not (isinstance(result, Tensor) and list(result.shape) == shape):
        raise UserError(f"{hook.setting} must give a reward for each view of each image, {shape}, not {_kind(result)}.")
    return result


def _loss(hook: _Hook, *arguments: Any) -> dict[str, Tensor]:
    terms = named_terms(hook.call(*arguments), hook.setting)
    if not any(term.requires_grad for term in terms.values()):
        raise UserError(f"{hook.setting} gives a loss with no gradient. It has to depend on student(…).")
    return {name or "views": term for name, term in terms.items()}


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"
