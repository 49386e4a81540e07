"""A run's config.yaml: every key, and two fields that say how the run began. It is both a config and a record.

Its older format is read here, and not in `fastdg.run.upgrade`, because `load_config` reads it too.
"""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fastdg.common.errors import Damaged, UserError, check_format
from fastdg.common.paths import path_from
from fastdg.config.checks import RETIRED, flatten
from fastdg.config.limits import LOADER, check_yaml
from fastdg.config.schema import Config

HEADER = "# Every key of a fastdg run. Training from this file repeats it."  # it marks the folder as ours
FORMAT = 2  # it also covers metrics.jsonl and skipped.jsonl
FIELDS = ("auto_chose", "began_in")


class RunFile(NamedTuple):
    keys: dict[str, Any]  # not validated, which is slow for many runs
    auto_chose: list[str]
    began_in: Path | None  # the run's working folder


def run_file_text(config: Config, auto_chose: list[str], folder: Path) -> str:
    """The working folder is stored as seen from the run's own, so that both may move."""
    fields = {"auto_chose": auto_chose, "began_in": path_from(folder.resolve(), Path.cwd())}
    keys = yaml.safe_dump(fields | asdict(config), sort_keys=False, allow_unicode=True)
    return f"{HEADER}\n# format: {FORMAT}\n{keys}"


def is_run_file(path: Path, content: bytes) -> bool:
    """Refuses one that a later fastdg wrote."""
    is_ours = content.startswith(HEADER.encode())
    if is_ours and (version := re.search(rb"^# format: (\d+)", content, re.MULTILINE)):
        check_format(path, int(version[1]), FORMAT)
    return is_ours


def read_run_file(path: Path) -> RunFile | None:
    """None if there is no such file, or if it is not a run's."""
    try:
        content = path.read_bytes()
        if not is_run_file(path, content):
            return None
        text = content.decode()
        check_yaml(text, str(path), most_values=10**6)  # a command may have had many
        keys: dict[str, Any] = flatten(_fields_of_format_1(text) | yaml.load(text, LOADER))
        chosen, began_in = keys.pop("auto_chose", []), keys.pop("began_in", None)
        folder = None if began_in is None else (path.parent.resolve() / str(began_in)).resolve()
        return RunFile(keys, [key for key in chosen if key in keys], folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UserError:
        raise
    except (OSError, ValueError, yaml.YAMLError, TypeError):
        raise Damaged(f"{path} cannot be read. Mend it, or move that run away.") from None


def as_config(tree: dict[Any, Any], text: str) -> dict[Any, Any]:
    """A config's tree, without what only a stored run has. Any other file is told that a key is gone."""
    dropped = {*FIELDS, *RETIRED} if text.startswith(HEADER) else FIELDS
    return {key: value for key, value in flatten(tree).items() if key not in dropped}


def _fields_of_format_1(text: str) -> dict[str, Any]:
    """They were comments."""
    fields: dict[str, Any] = {}
    if chosen := re.search(r"^# auto chose:(.*)", text, re.MULTILINE):
        fields["auto_chose"] = chosen[1].split()
    if began_in := re.search(r"^# began in: (.*)", text, re.MULTILINE):
        with suppress(ValueError):
            fields["began_in"] = json.loads(began_in[1])
    return fields
