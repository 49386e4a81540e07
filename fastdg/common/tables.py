"""A table of texts. Every command prints its tables from this, to a terminal, as Markdown, as LaTeX or on a page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

BEST, MISSING = "best", "missing"  # a cell's styles, which are also CSS classes


@dataclass(frozen=True)
class TextTable:
    rows: list[list[str]]  # the header first
    title: str = ""
    caption: str = ""
    styles: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by row and column

    def lines(self, most: int | None = None, rest: str = "") -> list[str]:
        """For a terminal. Beyond `most` rows, a last line counts the `rest`. A table with no rows has no lines."""
        header, *body = self.rows
        lines = ["  ".join(row) for row in _padded([header, *body[:most]])] if body else []
        return [*lines, f"and {len(body) - most:,} {rest}"] if most and len(body) > most else lines

    def markdown(self) -> str:
        header, *body = _padded(self.rows, least=3)
        rule = ["-" * len(header[0]), *(":".rjust(len(name), "-") for name in header[1:])]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))

    def in_markup(self, escaped: Callable[[str], str], bold: str) -> "TextTable":
        """`bold` is a format for the best cells."""
        rows = [list(map(escaped, row)) for row in self.rows]
        for (row, column), style in self.styles.items():
            if style == BEST:
                rows[row][column] = bold.format(rows[row][column])
        return replace(self, rows=rows)


def _padded(rows: list[list[str]], least: int = 0) -> list[list[str]]:
    """The first column is aligned left, and the others right."""
    first, *others = (max(least, *map(len, column)) for column in zip(*rows, strict=True))
    return [[name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows]
