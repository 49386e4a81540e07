"""Which known names a wrong one may stand for. Letters that two names merely share are no reason."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

MOST_SLIPS = 3
MOST_GUESSES = 3


def meant_by(name: str, choices: Sequence[str]) -> list[str]:
    """The choice that it misspells or lengthens, or those that it shortens. Often there is none."""
    own = _words(name)
    if same := [choice for choice in choices if sorted(_words(choice)) == sorted(own)]:
        return same[:1]
    if longer := [choice for choice in choices if _has(_words(choice), own)]:
        return sorted(longer, key=len)[:MOST_GUESSES]
    if near := {choice: slips for choice in choices if (slips := _slips(name, choice)) is not None}:
        return [min(near, key=lambda choice: (near[choice], -SequenceMatcher(None, name, choice).ratio()))]
    start = "".join(own)
    if len(start) > 2 and (longer := [choice for choice in choices if "".join(_words(choice)).startswith(start)]):
        return sorted(longer, key=len)[:MOST_GUESSES]
    # A short name, such as erm, is a part of many that mean something else.
    shorter = [choice for choice in choices if len(choice) > max(3, len(name) / 3) and _has(own, _words(choice))]
    return sorted(shorter, key=len)[-1:]


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[\s_.,=:/-]+", name.casefold()) if word]


def _has(words: list[str], part: list[str]) -> bool:
    return bool(part) and any(words[start : start + len(part)] == part for start in range(len(words)))


def _slips(name: str, choice: str) -> int | None:
    """None if there are too many. Parts that are right, as `optim` is in `optim.foo`, do not excuse any."""
    parts = name.casefold().split("."), choice.casefold().split(".")
    if len(parts[0]) == len(parts[1]):
        wrong = [pair for pair in zip(*parts, strict=True) if pair[0] != pair[1]]
        parts = [own for own, _ in wrong], [other for _, other in wrong]
    own, other = ("".join(_words(".".join(each))) for each in parts)
    short, long = sorted([len(own), len(other)])
    if long < 4 and own[:1] != other[:1] and sorted(own) != sorted(other):  # ARM is no slip for ERM
        return None
    begins_alike = long > 3 and own[: short // 2 + 1] == other[: short // 2 + 1]
    allowed = min(MOST_SLIPS, max(1, long // 4) + begins_alike, max(0, short - 1))
    return edits if long - short <= allowed and (edits := _edits(own, other)) <= allowed else None


def _edits(one: str, other: str) -> int:
    """To add, drop or change a letter is one edit, and so is to swap two neighbours."""
    rows = [list(range(len(other) + 1))]
    for i, letter in enumerate(one):
        row = [i + 1]
        for j, theirs in enumerate(other):
            cost = min(rows[i][j] + (letter != theirs), rows[i][j + 1] + 1, row[j] + 1)
            is_swap = i and j and letter == other[j - 1] and theirs == one[i - 1]
            row.append(min(cost, rows[i - 1][j - 1] + 1) if is_swap else cost)
        rows.append(row)
    return rows[-1][-1]
