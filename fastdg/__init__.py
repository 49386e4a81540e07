"""A GPU trainer for domain generalization: DCAug and SFA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["SFA", "Algorithm", "Needs", "Objective", "augment", "data", "load", "select_views"]

if TYPE_CHECKING:
    from fastdg import augment, data
    from fastdg.config.fields import Needs
    from fastdg.methods.algorithm import Algorithm
    from fastdg.methods.dcaug import select_views
    from fastdg.methods.objective import Objective
    from fastdg.methods.sfa import SFA
    from fastdg.model.trained import load

_HOMES = {
    "SFA": "methods.sfa",
    "Algorithm": "methods.algorithm",
    "Needs": "config.fields",
    "Objective": "methods.objective",
    "select_views": "methods.dcaug",
    "load": "model.trained",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `fastdg --help` does not wait for torch.
    if name in _HOMES:
        return getattr(import_module(f"fastdg.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"fastdg.{name}")
    raise AttributeError(f"module 'fastdg' has no attribute {name!r}")
