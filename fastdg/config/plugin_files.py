"""The files behind the plug-ins that a config names. A run keeps a copy of them, and knows their version."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from modulefinder import ModuleFinder
from pathlib import Path

from fastdg.common.paths import user_path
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
    for source, _ in map(split_name, names):
        folder = folder_for(config, source)
        # An installed module has the libraries that it imports beside it, and those are not its code.
        is_installed = str(folder).startswith(INSTALLED) and folder.is_dir()
        beside = [each.name.partition(".")[0] for each in folder.iterdir()] if is_installed else []
        finder = ModuleFinder([str(folder)], excludes={*beside, "fastdg"} - {source.partition(".")[0]})
        with suppress(ImportError, OSError, SyntaxError, ValueError, AttributeError):  # loading it will say why
            if source.endswith(".py"):
                finder.run_script(str(folder / Path(source).name))
            else:
                finder.import_hook(source)
        for module in finder.modules.values():
            if (file := getattr(module, "__file__", None)) and file.endswith(".py"):
                files[f"{_place(source)}/{Path(file).relative_to(folder).as_posix()}"] = Path(file).read_bytes()
    return files


def _place(source: str) -> str:
    """A name for the folder of one plug-in. Two files of one name may come from different folders."""
    return f"{Path(source).name.removesuffix('.py')}-{hashlib.sha256(ascii(source).encode()).hexdigest()[:6]}"
