"""Finds a class that was written for DomainBed, and asks its code and its registry which hyperparameters it has."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fastdg.common.errors import UserError
from fastdg.config.plugin_files import INSTALLED, folder_for, split_name
from fastdg.config.plugins import blamed, find, imported_afresh
from fastdg.config.presets import DOMAINBED
from fastdg.config.schema import Config

Hparams = dict[str, Any]


@dataclass(frozen=True)
class Code:
    title: str  # for messages
    kind: Any  # the class
    reads: set[str]  # whatever it, or the code that it calls, may look up in `hparams`
    scopes: list[dict[str, Any]]  # the globals of that code
    registry: dict[str, Any]  # and those of `hparams_registry`

    def hparams(self, dataset: str, seed: int | None = None) -> Hparams:
        """The defaults, or that seed's draws. A class that the registry does not know has those of its base."""
        with blamed(f"the registry of {self.title}"):
            common, defaults = self.common(dataset), self.registry["default_hparams"]
            name = next((each.__name__ for each in self.kind.__mro__ if defaults(each.__name__, dataset) != common), "")
            name = name or self.kind.__name__
            found = defaults(name, dataset) if seed is None else self.registry["random_hparams"](name, dataset, seed)
        return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in found.items()}

    def common(self, dataset: str) -> Hparams:
        """What the registry gives to every algorithm."""
        return dict(self.registry["default_hparams"]("ERM", dataset))


def load_code(config: Config) -> Code:
    """Call it inside `imported_afresh`."""
    title, name = config.objective.name, config.objective.plugin
    copy = folder_for(config, split_name(name)[0])
    sys.path.append(str(folder_for(config, DOMAINBED)))
    if not ((copy / DOMAINBED).is_dir() or find_spec(DOMAINBED)):
        raise UserError(
            f"{title} needs the package `domainbed`, which is not found. Clone DomainBed or your fork of it, and add "
            "the clone's folder to PYTHONPATH."
        )
    kind = find(config, title, name, "class with `update` and `predict`", _is_algorithm, title)
    defaults = find(config, title, f"{DOMAINBED}.hparams_registry:default_hparams", "function", callable, title)
    functions = _reached_from(kind)
    if not any(function.__name__ == "Featurizer" for function in functions):
        raise UserError(f"{title} cannot be trained: it never calls `networks.Featurizer`, which gives the backbone.")
    reads = {name for function in functions for code in _codes(function.__code__) for name in _looked_up(code)}
    scopes = {id(function.__globals__): function.__globals__ for function in functions}
    return Code(title, kind, reads, [*scopes.values()], inspect.unwrap(defaults).__globals__)


_known: dict[tuple[object, ...], tuple[Code, list[object]]] = {}


def known_code(config: Config) -> Code:
    """For reading configs, of which a sweep has many. The files are imported again only if one has changed."""
    sources = split_name(config.objective.plugin)[0], DOMAINBED
    place = config.objective.name, *(folder_for(config, source) for source in sources)
    if place not in _known or _stamps(_known[place][0]) != _known[place][1]:
        with imported_afresh(config):
            code = load_code(config)
        _known[place] = code, _stamps(code)
    return _known[place][0]


def _stamps(code: Code) -> list[object]:
    files = [Path(scope.get("__file__", "")) for scope in (*code.scopes, code.registry)]
    return [file.is_file() and (file.stat().st_mtime_ns, file.stat().st_size) for file in files]


def _is_algorithm(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "update") and hasattr(value, "predict")


def _reached_from(kind: type) -> list[FunctionType]:
    """Its methods, and whatever they name in turn, short of the libraries."""
    packages = {DOMAINBED, kind.__module__.partition(".")[0]}
    seen: dict[int, object] = {}
    waiting: list[Any] = [kind]
    functions = []
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, type):
            waiting += [*item.__bases__, *vars(item).values()]
        elif isinstance(item, staticmethod | classmethod | property):
            waiting.append(item.fget if isinstance(item, property) else item.__func__)
        elif isinstance(item, FunctionType):
            waiting.append(getattr(item, "__wrapped__", None))
            is_library = item.__code__.co_filename.startswith((*INSTALLED, "<"))
            if not is_library or item.__globals__.get("__name__", "").partition(".")[0] in packages:
                functions.append(item)
                waiting += _named_by(item)
    return functions


def _named_by(function: Callable[..., Any]) -> list[object]:
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    found = [function.__globals__.get(name) for name in names]
    for module in found:  # it grows, for `package.module.name`
        if isinstance(module, ModuleType):
            inside = [vars(module).get(name) for name in names]
            found += [each for each in inside if not any(each is other for other in found)]
    return found


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _looked_up(code: CodeType) -> set[str]:
    """Any text may be a key. Some forks write `hparams.name`."""
    steps = pairwise(dis.get_instructions(code))
    names = {then.argval for first, then in steps if then.opname == "LOAD_ATTR" and "hparams" in first.argrepr}
    return names | {constant for constant in code.co_consts if isinstance(constant, str)}
