"""Keeps a library from loading another that it may never use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


@contextmanager
def deferring(module: str) -> Iterator[None]:
    """Code that imports `module` inside this block gets a stand-in, which imports it when it is used afterwards."""
    stand_in = _StandIn(module)
    sys.modules.setdefault(module, stand_in)
    try:
        yield
    finally:
        if sys.modules[module] is stand_in:
            del sys.modules[module]
