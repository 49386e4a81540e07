"""A table for a terminal."""


def aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        name.ljust(first) + "".join(map(str.rjust, cells, (width + 2 for width in widths))) for name, *cells in rows
    ]
