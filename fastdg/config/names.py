"""Keys whose values are names. YAML would read the domain 007 as 7, no as false and 1.10 as 1.1."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import yaml

from fastdg.common.errors import UserError
from fastdg.config.limits import check_yaml

NULLS = ("", "~", "null", "Null", "NULL")
NULL = "null"
WITH_NULLS = ("data.columns", "data.parts", "data.rename")  # a value in these may be null, and is kept as that word
IN_ORDER = ("data.added",)  # lists whose order has a meaning


def quote_names(text: str, keys: Collection[str]) -> str:
    """The same YAML on the same lines, with the values of `keys` in quotes."""
    scalars = {node.start_mark.index: node for node in _named(yaml.compose(text, yaml.SafeLoader), "", keys)}
    for start, node in sorted(scalars.items(), reverse=True):
        if text[start : node.end_mark.index] == node.value and node.value not in NULLS:
            text = text[:start] + json.dumps(node.value, ensure_ascii=False) + text[node.end_mark.index :]
    return text


def parse_names(key: str, text: str) -> Any:
    """From the command line: `a`, `a,b`, `[a, b]` or `{a: b}`."""
    if not text.startswith(("[", "{")):
        return [name.strip() for name in text.split(",")] if "," in text else text
    check_yaml(text, key)
    try:
        return yaml.load(text, yaml.BaseLoader)  # which makes every scalar a string
    except yaml.YAMLError:
        raise UserError(f"{key}={text} cannot be read. Is a bracket or a quote left open?") from None


def checked_names(key: str, value: Any, types: tuple[Any, ...]) -> Any:
    if dict[str, str] in types:
        if key in WITH_NULLS and isinstance(value, dict):
            value = {name: NULL if each in (None, *NULLS[1:]) else each for name, each in value.items()}
        if not (isinstance(value, dict) and all(map(_is_name, [*value, *value.values()]))):
            raise UserError(f"{key} must map names to values, as in {key}.NAME=VALUE, not {value!r}.")
        return value or None
    names = value if isinstance(value, list) else [value]
    if not (all(map(_is_name, names)) and names):
        raise UserError(f"{key} must be a name or a list of names, or null, not {value!r}.")
    names = list(dict.fromkeys(names)) if key in IN_ORDER else sorted(set(names))
    return names[0] if len(names) == 1 and str in types else names


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _named(node: Any, key: str, keys: Collection[str]) -> Iterator[Any]:
    if isinstance(node, yaml.ScalarNode) and ".".join(key.split(".")[:2]) in keys:  # or an entry, as data.rename.X is
        yield node
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _named(item, key, keys)
    elif isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if key in keys:  # as in data.rename, both sides are names
                yield from _named(name, key, keys)
                yield from _named(value, key, keys)
            else:  # in a row, keys start afresh below `when` and `set`
                inner = "" if key == "rows" else f"{key}.{name.value}".removeprefix(".")
                yield from _named(value, inner, keys)
