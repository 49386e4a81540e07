"""Which of a table's columns holds what."""

import re
from collections.abc import Mapping, Sequence

from fastdg.common.errors import UserError
from fastdg.config.names import NULL

# In order of preference, without case or punctuation.
NAMES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"),
    "label": ("classname", "labelname", "label", "class", "category"),
    "domain": ("domain", "domainname", "environment", "env", "site", "camera"),
    "split": ("split", "subset", "part"),
    "group": (),
    "present": (),
}
MOST_COLUMNS, MOST_VALUES, LONGEST_VALUE = 20, 3, 40  # in a message

Sample = Sequence[Sequence[str]]  # a table's first rows


def simplified(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def find_columns(header: Sequence[str], chosen: Mapping[str, str]) -> dict[str, int]:
    """The position of each role that has a column. `chosen` is `data.columns`."""
    headings = list(map(simplified, header))
    taken = set(map(simplified, chosen.values()))
    found = {}
    for role, usual in NAMES.items():
        names = [simplified(chosen[role])] if role in chosen else [name for name in usual if name not in taken]
        if name := next((name for name in names if name in headings), None):
            found[role] = headings.index(name)
    return found


def missing_roles(found: Mapping[str, int], chosen: Mapping[str, str]) -> list[str]:
    wanted = ["path", "label", *(role for role, name in chosen.items() if name != NULL)]
    return [role for role in dict.fromkeys(wanted) if role not in found]


def refuse_twins(header: Sequence[str], found: Mapping[str, int], source: str) -> None:
    for position in found.values():
        if list(map(simplified, header)).count(simplified(header[position])) > 1:
            raise UserError(f"{source}: two columns are called '{header[position]}'. Rename one.")


def ask_for(missing: list[str], header: Sequence[str], chosen: Mapping[str, str], sample: Sample) -> str:
    """Shows the columns with a few of their values, and the keys that would choose among them."""
    wanted = " or ".join(f"'{chosen[role]}'" if role in chosen else f"for the {role}" for role in missing)
    shown = [_with_values(name, column_of(sample, at)) for at, name in enumerate(header[:MOST_COLUMNS]) if name]
    if len(header) > MOST_COLUMNS:
        shown.append(f"{len(header) - MOST_COLUMNS:,} more")
    keys = " ".join(f"data.columns.{role}=NAME" for role in missing)
    return f"there is no column {wanted} among {', '.join(shown) or 'none'}. Choose with {keys}"


def column_of(sample: Sample, position: int) -> list[str]:
    """Its cells that are not empty."""
    return [row[position].strip() for row in sample if position < len(row) and row[position].strip()]


def _with_values(name: str, values: list[str]) -> str:
    few = [repr(value[:LONGEST_VALUE]) for value in list(dict.fromkeys(values))[:MOST_VALUES]]
    return repr(name[:LONGEST_VALUE]) + (f" ({', '.join(few)})" if few else "")


def whole_number(name: str) -> str:
    """A spreadsheet or pandas may write the class 3 as 3.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)
