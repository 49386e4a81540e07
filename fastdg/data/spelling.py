"""When two names of a class or a domain count as the same."""

import re
import unicodedata


def fold(name: str) -> str:
    """Without case, spacing or Unicode form. A hyphen stays, as in A- and -1, and so does a gap between digits."""
    words = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
    return re.sub(r"(?<!\d) | (?!\d)", "", words)


def as_label(name: str, integer_labels: bool) -> int | str:
    """A class as a program knows it. `integer_labels` is that key of `data`."""
    return int(name) if integer_labels and re.fullmatch(r"0|-?[1-9][0-9]*", name) else name
