"""Whatever gets each line of metrics: TensorBoard, Weights & Biases and a user's own callbacks."""

import inspect
import logging
from collections.abc import Callable
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.config.plugins import blamed, describe_error, find
from fastdg.run.dashboards import RunInfo, TensorBoard, WeightsAndBiases

log = logging.getLogger(__name__)


class Callbacks:
    """One that fails during training gets a warning, and the run goes on."""

    def __init__(self, config: Config) -> None:
        """Finds them, and starts none."""
        self._found: dict[str, Callable[..., Any]] = {}
        self._started: dict[str, Callable[..., Any]] = {}
        self._failed: set[str] = set()
        if config.train.tensorboard:
            self._found["train.tensorboard=true"] = TensorBoard
        if config.train.wandb:
            if find_spec("wandb") is None:
                raise UserError('train.wandb=true needs the wandb extra. In the checkout, run: pip install ".[wandb]"')
            self._found["train.wandb=true"] = WeightsAndBiases
        for name in config.hooks.callbacks or ():
            found = find(config, "hooks.callbacks", name, "function or class", callable)
            self._found[f"hooks.callbacks={name}"] = found
        for setting, found in self._found.items():
            _check_takes_one(setting, found, "run" if isinstance(found, type) else "line")

    def start(self, run: RunInfo) -> None:
        for setting, found in self._found.items():
            with blamed(setting):
                self._started[setting] = found(deepcopy(run)) if isinstance(found, type) else found
            _check_takes_one(setting, self._started[setting], "line")

    def add_line(self, line: dict[str, Any]) -> None:
        self._call("__call__", line)

    def finish(self, result: dict[str, Any]) -> None:
        self._call("finish", result)

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: Any) -> None:
        for setting, callback in self._started.items():
            try:
                if hasattr(callback, method):
                    getattr(callback, method)(*deepcopy(arguments))
            except Exception as error:  # a fault in logging must not cost the training
                if setting not in self._failed:
                    log.warning("the run goes on, but %s failed with %s", setting, describe_error(error))
                self._failed.add(setting)


def _check_takes_one(setting: str, callback: Callable[..., Any], argument: str) -> None:
    try:
        inspect.signature(callback).bind(argument)
    except TypeError as error:
        raise UserError(f"{setting} must take ({argument}), and does not: {error}.") from None
