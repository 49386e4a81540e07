"""With data.multilabel, the index treats each combination of classes as one label, which it writes as `cat;dog`."""

import json
import re
from collections.abc import Iterable

from fastdg.common.errors import UserError
from fastdg.config.names import parse_names

JOINER = ";"
NO_CLASS = "(none)"
USUAL_SEPARATORS = r"[;|,]"


def joined(classes: Iterable[str]) -> str:
    names = sorted(set(classes) - {"", NO_CLASS})
    if odd := [name for name in names if JOINER in name]:
        raise UserError(f"with data.multilabel=true, a class cannot have '{JOINER}' in its name, as '{odd[0]}' does.")
    return JOINER.join(names) or NO_CLASS


def members(label: str) -> list[str]:
    return [] if label == NO_CLASS else label.split(JOINER)


def split_label(text: str, separator: str | None) -> list[str] | dict[str, str]:
    """The classes in a cell or in a folder's name, or a flag for each class. `separator` is data.separator."""
    if not is_bracketed(text):
        pattern = USUAL_SEPARATORS if separator is None else r"\s" if separator == "space" else re.escape(separator)
        return [name.strip() for name in re.split(pattern, text)]
    try:
        found = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):  # as Python prints it
        found = parse_names("the label", f"[{text[1:-1]}]" if text[0] == "(" else text)
    if isinstance(found, dict):
        values = list(found.values())
        if len(values) == 1 and isinstance(values[0], list):  # as {"choices": ["cat", "dog"]}
            found = values[0]
        elif all(value == "" for value in values):  # a set
            found = list(found)
        else:
            return {name: "" if value is None else str(value) for name, value in found.items()}
    if not (isinstance(found, list) and all(isinstance(name, str) for name in found)):
        raise UserError(f"the label {text[:40]} is not a list of names.")
    return [name.strip() for name in found]


def is_bracketed(text: str) -> bool:
    """Whether it is a list, an object or a tuple. A name such as '(none)' is not."""
    return text.startswith(("[", "{")) or bool(re.fullmatch(r"""\((['"].*['"],?|\d+,[\d, ]*)?\)""", text))
