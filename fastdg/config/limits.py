"""Refuses YAML that would take long to read, or much memory, before anything is built from it."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import yaml

from fastdg.common.errors import UserError
from fastdg.common.text import open_text

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

MOST_BYTES = 10**6
MOST_LEVELS = 32
MOST_VALUES = 10_000  # with each alias written out. OmegaConf has the same limit
MOST_COMBINATIONS = 10_000


def read_yaml_text(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path} is larger than the limit of {MOST_BYTES // 10**6} MB. Is it really a config?")
    with open_text(path) as file:
        text = file.read()
    check_yaml(text, str(path))
    return text


@cache  # a sweep reads one file for each of its runs
def check_yaml(text: str, source: str, most_values: int = MOST_VALUES) -> None:
    """Mistakes in the syntax are left to the reader that follows, which explains them."""
    for loader in (LOADER, yaml.SafeLoader):  # the quick one gives up on some text that the other would go on with
        with suppress(yaml.YAMLError, UnicodeError):
            return _check_events(yaml.parse(text, loader), source, most_values)


def _check_events(events: Iterable[yaml.Event], source: str, most_values: int) -> None:
    total = 0
    sizes: dict[str | None, float] = {}  # by anchor
    unclosed: list[tuple[str | None, int]] = []  # each collection's anchor, and the total when it began
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            sizes[event.anchor] = math.inf  # for an alias inside it, which would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, began = unclosed.pop()
            sizes[anchor] = total - began
        if isinstance(event, yaml.AliasEvent):
            total += int(min(sizes.get(event.anchor, 1), most_values))
        elif isinstance(event, yaml.NodeEvent):
            total += 1
        if len(unclosed) > MOST_LEVELS:
            raise UserError(f"{source} is nested more deeply than the limit of {MOST_LEVELS} levels.")
        if total > most_values:
            raise UserError(f"{source} has more than the limit of {most_values:,} values, counting its aliases.")


def check_references(text: str) -> None:
    """Values that repeat one another through ${key} multiply as aliases do."""
    uses = Counter(re.findall(r"\$\{(?!oc\.env)[^${},]*?(\w+)\W*?[,}]", text))
    if math.prod(uses.values()) > MOST_COMBINATIONS:
        raise UserError(f"its ${{…}} references could multiply past the limit of {MOST_COMBINATIONS:,} values.")
