"""Finds the code that a config names as FILE.py:Name or module:Name, and reports the mistakes in it."""

import logging
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from fastdg.common.errors import Stopped, TrainingError, UserError, first_line, is_out_of_memory, suggest
from fastdg.common.text import parse_json
from fastdg.config.plugin_files import INSTALLED, files_of, folder_for, split_name
from fastdg.config.schema import Config

log = logging.getLogger(__name__)

LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib")), "<")


def find(config: Config, key: str, name: str, wanted: str, fits: Callable[[Any], bool], title: str = "") -> Any:
    """The object that `key=name` means. `wanted` says in words what `fits` accepts, and `title` what the user wrote."""
    source, attribute = split_name(name)
    if attribute == "py" or not source:
        raise UserError(
            f"{key}={name} does not say where to find a {wanted}. Write {name if source else 'FILE.py'}:Name."
        )
    if source == "__main__":
        raise UserError(
            f"{key}={name} is in no file of its own, so the run could not keep a copy of it. Save it as FILE.py, "
            f"with %%writefile in a notebook, and set {key}=FILE.py:{attribute}."
        )
    folder = folder_for(config, source)
    if config.stored_in and folder.is_relative_to(config.stored_in):
        log.info("%s is the run's own copy, in %s", source, folder)
        sys.path.insert(0, str(folder))
    with blamed(title or f"{key}={name}"):
        names = _run_file(key, folder / Path(source).name) if source.endswith(".py") else _import(key, source, folder)
    found = [each for each, value in names.items() if fits(value)]
    if attribute not in found:
        own = [each for each in found if getattr(names[each], "__module__", None) == names["__name__"]]
        raise UserError(f"{source} has no {wanted} called '{attribute}'. {suggest(attribute, own)}".strip())
    return names[attribute]


@contextmanager
def imported_afresh(config: Config) -> Iterator[None]:
    """A run trains the code that its plug-ins' files hold now, whatever this process has imported before."""
    packages = {place.split("/")[1].removesuffix(".py") for place in files_of(config)} - sys.stdlib_module_names

    def take_out() -> dict[str, Any]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
        own = [name for name in names if not str(getattr(sys.modules[name], "__file__", "")).startswith(INSTALLED)]
        return {name: sys.modules.pop(name) for name in own}

    earlier, path = take_out(), sys.path.copy()
    invalidate_caches()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(earlier)
        sys.path[:] = path


def typed_options(options: Mapping[str, str] | None) -> dict[str, Any]:
    return {option: _typed(text) for option, text in (options or {}).items()}


@contextmanager
def blamed(plugin: str) -> Iterator[None]:
    """Turns an error into a message that names the plug-in."""
    try:
        yield
    except (UserError, TrainingError, Stopped):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{plugin} failed with {describe_error(error)}") from None


def describe_error(error: Exception) -> str:
    """The error, followed by the lines of the user's own code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(LIBRARIES)]
    places = [f"  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in frames]
    return "\n".join([f"{type(error).__name__}: {first_line(error)}.", *places])


def _run_file(key: str, path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{key} points to {path.absolute()}, which is not a file.")
    sys.path.append(str(path.absolute().parent))  # for the files beside it
    return runpy.run_path(str(path))


def _import(key: str, module: str, folder: Path) -> dict[str, Any]:
    sys.path.append(str(folder))  # `python -m fastdg` looks in the working folder, and the `fastdg` script does not
    try:
        if all(part.isidentifier() for part in module.split(".")):
            return vars(import_module(module))
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
    raise UserError(f"{key} needs the module '{module}', which is not found. Install it, or name FILE.py:Name.")


def _typed(text: str) -> Any:
    for read in (int, float, parse_json):
        try:
            return read(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            continue
    return text
