"""With data.multilabel, the index treats each combination of classes as one label, which it writes as `cat;dog`."""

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


def split_label(text: str, separator: str | None) -> list[str]:
    """The classes in a cell or in a folder's name. `separator` is data.separator."""
    if text.startswith(("[", "{")):
        names = parse_names("the label", text)
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise UserError(f"the label {text[:40]} is not a list of names.")
    else:
        pattern = USUAL_SEPARATORS if separator is None else r"\s" if separator == "space" else re.escape(separator)
        names = re.split(pattern, text)
    return [name.strip() for name in names]
