"""A GPU trainer for domain generalization: DCAug and SFA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["Run", "TrainingError", "UserError", "fit", "fit_many", "load", "open_run"]
__all__ += ["adapt", "audit", "distill", "export"]
__all__ += ["SFA", "Algorithm", "Needs", "Objective", "augment", "data", "select_views"]

if TYPE_CHECKING:
    from fastdg import augment, data
    from fastdg.api import distill, fit, fit_many, open_run
    from fastdg.common.errors import TrainingError, UserError
    from fastdg.config.fields import Needs
    from fastdg.deploy import adapt, audit, export
    from fastdg.methods.algorithm import Algorithm
    from fastdg.methods.dcaug import select_views
    from fastdg.methods.objective import Objective
    from fastdg.methods.sfa import SFA
    from fastdg.model.trained import load
    from fastdg.run import Run

_HOMES = {
    "fit": "api",
    "fit_many": "api",
    "open_run": "api",
    "distill": "api",
    "audit": "deploy",
    "adapt": "deploy",
    "export": "deploy",
    "Run": "run",
    "UserError": "common.errors",
    "TrainingError": "common.errors",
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


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
