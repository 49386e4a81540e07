"""A run's config.yaml: every key, and two fields that say how the run began. It is both a config and a record.

Its older format is read here, and not in `fastdg.run.upgrade`, because `load_config` reads it too.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fastdg.common.errors import UserError
from fastdg.config.checks import flatten
from fastdg.config.limits import LOADER, check_yaml
from fastdg.config.schema import Config

HEADER = "# Every key of a fastdg run. Training from this file repeats it."  # it marks the folder as ours
FORMAT = 2
FIELDS = ("auto_chose", "began_in")
RETIRED = {"train.reuse_scoring"}  # keys that only stored runs have


class RunFile(NamedTuple):
    keys: dict[str, Any]  # not validated, which is slow for many runs
    auto_chose: list[str]
    began_in: Path | None  # the run's working folder


def run_file_text(config: Config, auto_chose: list[str], folder: Path) -> str:
    """The working folder is stored as seen from the run's own, so that both may move."""
    fields = {"auto_chose": auto_chose, "began_in": os.path.relpath(Path.cwd(), folder.resolve())}
    return f"{HEADER}\n# format: {FORMAT}\n" + yaml.safe_dump(
        asdict(config) | fields, sort_keys=False, allow_unicode=True
    )


def read_run_file(path: Path) -> RunFile | None:
    """None if there is no such file, or if it is not a run's."""
    try:
        content = path.read_bytes()
        if not content.startswith(HEADER.encode()):
            return None
        text = content.decode()
        check_yaml(text, str(path), most_values=10**6)  # a command may have had many
        keys = flatten(_fields_of_format_1(text) | yaml.load(text, LOADER))
        chosen, began_in = keys.pop("auto_chose", []), keys.pop("began_in", None)
        folder = None if began_in is None else (path.parent.resolve() / str(began_in)).resolve()
        return RunFile(keys, [key for key in chosen if key in keys], folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UserError:
        raise
    except (OSError, ValueError, yaml.YAMLError, TypeError):
        raise UserError(f"{path} cannot be read. Mend it, or move that run away.") from None


def _fields_of_format_1(text: str) -> dict[str, Any]:
    """They were comments."""
    fields: dict[str, Any] = {}
    if chosen := re.search(r"^# auto chose:(.*)", text, re.MULTILINE):
        fields["auto_chose"] = chosen[1].split()
    if began_in := re.search(r"^# began in: (.*)", text, re.MULTILINE):
        with suppress(ValueError):
            fields["began_in"] = json.loads(began_in[1])
    return fields
