"""CSV from which a reader gets back every character of a path or a name."""

import csv
import io
import re
from collections.abc import Iterable


def csv_record(cells: Iterable[str], delimiter: str = ",") -> str:
    """Without the line's end."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\r\n").writerow(cells)  # only those characters get quotes
    return text.getvalue().removesuffix("\r\n")


def csv_line(cells: Iterable[str]) -> bytes:
    """UTF-8, except that a file's name keeps any bytes that are not."""
    return f"{csv_record(cells)}\n".encode(errors="surrogateescape")


def as_text_cell(name: str) -> str:
    """A spreadsheet would run a cell such as =1+1, unless it has an apostrophe in front. A plain number is safe."""
    return f"'{name}" if re.match(r"\s*[=+@-]|[\t\r]", name) and not re.fullmatch(r"-\d+(\.\d+)?", name) else name
