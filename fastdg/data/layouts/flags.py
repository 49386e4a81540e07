"""Cells that say whether an image has a class: 1 and 0, true and false, 1 and -1, or 1 and a blank."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from fastdg.common.errors import UserError
from fastdg.data.label_sets import NO_CLASS

WORDS = {"true": 1, "false": 0, "": 0}
ANSWERS = {"yes": "1", "no": "0", "y": "1", "n": "0", "present": "1", "absent": "0", "positive": "1", "negative": "0"}
UNCERTAIN = {"refuse": False, "absent": False, "present": True, "drop": None}  # what -1 is, by data.uncertain


@lru_cache(1024)
def as_flag(cell: str) -> int | None:
    """1, 0 or -1. None if the cell is no flag."""
    try:
        return {1.0: 1, 0.0: 0, -1.0: -1}.get(float(cell.replace(",", ".")))
    except ValueError:
        return WORDS.get(cell.strip().lower())


def as_digit(cell: str) -> str:
    """Yes and no are flags only in a column that is known to hold flags."""
    return ANSWERS.get(cell.strip().lower(), cell)


def as_vector(label: str) -> list[str]:
    """The flags in a label such as [1, 0, 1], 1 0 1 or 101. Empty if it has anything else."""
    cells = list(label) if re.fullmatch("[01]{3,}", label) else re.findall(r"""[^][()\s,;|'"]+""", label)
    return [] if None in map(as_flag, cells) else cells


def vector_length(sizes: Counter[str]) -> int:
    """0 unless the labels have a place for each class. As classes' numbers, nearly every image would have both."""
    lengths: Counter[int] = Counter()
    for label, size in sizes.items():
        if cells := as_vector(label):
            lengths[len(cells)] += size
        elif label.strip("[]() ") and label != NO_CLASS:
            return 0
    usual = max(lengths, key=lengths.__getitem__, default=0)
    return usual if usual > 1 and lengths[usual] >= (0.9 if usual > 2 else 1) * lengths.total() else 0


def meanings(cells: Iterable[str], uncertain: str, source: str) -> dict[str, bool | None]:
    """Whether each flag of a file gives its class. None leaves the image out. `uncertain` is data.uncertain."""
    flags = {cell: flag for cell in set(cells) if (flag := as_flag(as_digit(cell))) is not None}
    if uncertain == "refuse" and {0, -1} <= set(flags.values()):
        raise UserError(
            f"{source}: its flags have -1 as well as 0 or a blank, so -1 may mean 'uncertain'. Set "
            "data.uncertain=absent or data.uncertain=present, or leave those images out with data.uncertain=drop."
        )
    return {cell: UNCERTAIN[uncertain] if flag < 0 else bool(flag) for cell, flag in flags.items()}
