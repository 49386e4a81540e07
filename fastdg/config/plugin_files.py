"""The files behind the plug-ins that a config names. A run keeps a copy of them, and knows their version."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from fastdg.common.paths import user_path
from fastdg.config.presets import DOMAINBED
from fastdg.config.schema import Config

COPIES = "plugins"  # in a run's folder
INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))

Files = dict[str, bytes]  # by their places in `COPIES`


def split_name(name: str) -> tuple[str, str]:
    """The file or module, and the name in it."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    return source, attribute


def folder_for(config: Config, source: str) -> Path:
    """Where a plug-in's file lies, or its module's top package. A run's config.yaml names the run's own copies."""
    if config.stored_in and (copy := config.stored_in / COPIES / _place(source)).is_dir():
        return copy
    if source.endswith(".py"):
        return user_path(source).absolute().parent
    folders = (Path(each).absolute() for each in [*sys.path, "."])
    return next((each for each in folders if PathFinder.find_spec(source.partition(".")[0], [str(each)])), Path.cwd())


def files_of(config: Config) -> Files:
    """Of every plug-in, with the files beside it that it imports."""
    return _files(config, [*config.plugins_that_train, *(config.hooks.callbacks or ())])


def versions_of(config: Config) -> dict[str, str]:
    """For each file or module whose code changes what is trained, a digest of that code."""
    versions = {}
    for name in config.plugins_that_train:
        contents = [content.splitlines() for _, content in sorted(_files(config, [name]).items())]
        versions[split_name(name)[0]] = hashlib.sha256(repr(contents).encode()).hexdigest()[:8]
    return versions


def _files(config: Config, names: Iterable[str]) -> Files:
    files = {}
    for plugin in names:
        source, _ = split_name(plugin)
        folder = folder_for(config, source)
        found = [folder / Path(source).name] if source.endswith(".py") else _module_files(folder, source)
        if config.objective.is_domainbeds and plugin == config.objective.plugin:  # no class imports its registry
            found += [each for each in _module_files(folder, f"{DOMAINBED}.hparams_registry") if each not in found]
        # An installed module has the libraries that it imports beside it, and those are not its code.
        within = folder / source.partition(".")[0] if str(folder).startswith(INSTALLED) else folder
        for file in found:
            with suppress(OSError, SyntaxError, ValueError):  # loading it will say why
                content = files[f"{_place(source)}/{file.relative_to(folder).as_posix()}"] = file.read_bytes()
                imported = {each for name in _imports(content, file, folder) for each in _module_files(folder, name)}
                found += [each for each in imported - set(found) if each.is_relative_to(within)]
    return files


def _imports(code: bytes, file: Path, folder: Path) -> Iterator[str]:
    """Whatever may be a module's name. `modulefinder` would stop at a folder that has no __init__.py."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(folder).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def _module_files(folder: Path, module: str) -> list[Path]:
    """Those that importing it would run. A checkout of fastdg itself may lie there too."""
    parts = module.split(".")
    places = [folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1) if parts[0] != "fastdg"]
    return [file for place in places for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()]


def _place(source: str) -> str:
    """A name for the folder of one plug-in. Two files of one name may come from different folders."""
    return f"{Path(source).name.removesuffix('.py')}-{hashlib.sha256(ascii(source).encode()).hexdigest()[:6]}"
