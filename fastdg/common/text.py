"""Text as editors save it."""

import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from fastdg.common.errors import UserError

SAMPLED = 2**16  # bytes
SURE = 0.8  # chardet gives Unicode at least this. Its guesses at a table in an older encoding stay far below
MISTAKEN_FOR_ASCII = ("utf-7", "hz")


@dataclass
class Texts:
    """Opens a data set's text files. One whose encoding is not sure is read by a guess, and noted in `unsure`."""

    encoding: str | None = None  # data.encoding, which takes the place of a guess
    unsure: dict[Path, str] = field(default_factory=dict)  # what to tell the user of each

    def open(self, path: Path) -> TextIO:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}.") from None
        return self._lines(path, content, "strict")

    def first_lines(self, path: Path) -> list[str]:
        """Enough of a file of any size to tell what it is."""
        with path.open("rb") as file:
            beginning, end_of_line = file.read(SAMPLED), file.readline(SAMPLED)
        return list(self._lines(path, beginning + end_of_line[: len(end_of_line) // 2 * 2], "replace"))

    def _lines(self, path: Path, content: bytes, errors: str) -> TextIO:
        import chardet  # imported late, for a quick --help

        found = chardet.detect(
            content, max_bytes=len(content) + 1, exclude_encodings=MISTAKEN_FOR_ASCII, prefer_superset=True
        )
        is_sure = found["confidence"] >= SURE or not content
        encoding = (found["encoding"] if is_sure else self.encoding or found["encoding"]) or self.encoding or "utf-8"
        try:
            text = content.decode(encoding, errors)
            utf8 = text.encode()
        except UnicodeError as error:
            line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise UserError(f"{path}, line {line}: this is not {encoding} text. Save it as UTF-8.") from None
        if not (is_sure or self.encoding):
            odd = re.search(r"[^\0-\x7f]", text)
            self.unsure[path] = _doubt(path, text, odd.start() if odd else 0, encoding.lower())
        return io.TextIOWrapper(io.BytesIO(utf8), "utf-8")  # a `StringIO` would take four bytes for each character


def _doubt(path: Path, text: str, at: int, guess: str) -> str:
    line, words = text.count("\n", 0, at) + 1, text[max(text.rfind("\n", 0, at) + 1, at - 30) : at + 30]
    return (
        f"{path} is not UTF-8, and its encoding cannot be told for sure. Save it as UTF-8, or name the encoding. With "
        f"data.encoding={guess}, line {line} has {words.splitlines()[0]!r}. Excel saves Western languages as cp1252."
    )


def open_text(path: Path) -> TextIO:
    """For a file whose encoding no key can name, such as a config."""
    texts = Texts()
    lines = texts.open(path)
    if texts.unsure:
        raise UserError(f"the encoding of {path} cannot be told for sure, so save it as UTF-8.")
    return lines


def parse_json(content: str | bytes) -> Any:
    """As `json.loads`, but brackets that nest too deeply are a `ValueError` like any other damage."""
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("its brackets nest too deeply") from None
