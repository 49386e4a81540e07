"""A checksum inside a file, which shows that fastdg wrote it and that nothing has changed it since.

It stands in a comment or in the metadata. It is the SHA-256 of the file with zeros in its place.
"""

import hashlib
import re
import zlib
from collections.abc import Callable
from pathlib import Path

PREFIX, DIGITS = b"fastdg-sha256-", 64
BLANK = PREFIX + b"0" * DIGITS
MARK = re.compile(PREFIX + b"[0-9a-f]{%d}" % DIGITS)
NEAR_AN_END = 512  # bytes
PNG_SIGNATURE, PNG_TEXT = b"\x89PNG", b"tEXtComment\0"

Halves = tuple[bytes, bytes]  # of a file: before its mark, and after


def _in_markup(content: bytes) -> Halves:
    return content + b"\n<!-- ", b" -->\n"


def _in_latex(content: bytes) -> Halves:
    return content + b"% ", b"\n"


def _in_json(content: bytes) -> Halves:
    return content.rstrip().removesuffix(b"}").rstrip() + b',\n  "checksum": "', b'"\n}\n'


def _in_pdf(content: bytes) -> Halves:
    """After the table of offsets, so that they still hold."""
    at = content.rindex(b"startxref")
    return content[:at] + b"% ", b"\n" + content[at:]


def _in_png(content: bytes) -> Halves:
    """A text chunk before the closing one. Its CRC follows from the mark."""
    return content[:-12] + (len(PNG_TEXT) - 4 + len(BLANK)).to_bytes(4) + PNG_TEXT, bytes(4) + content[-12:]


def _in_jpeg(content: bytes) -> Halves:
    """A comment after JFIF's segment, which has to be the first."""
    at = 4 + int.from_bytes(content[4:6])
    return content[:at] + b"\xff\xfe" + (2 + len(BLANK)).to_bytes(2), content[at:]


def _in_onnx(content: bytes) -> Halves:
    """Protobuf merges messages that follow one another, so this adds one entry to the metadata."""
    import onnx

    entry = onnx.StringStringEntryProto(key="checksum", value=f'"{BLANK.decode()}"')
    before, _, after = onnx.ModelProto(metadata_props=[entry]).SerializeToString().partition(BLANK)
    return content + before, after


def _in_safetensors(content: bytes) -> Halves:
    opening, field, closing = b'{"__metadata__":{', b'"checksum":"', b'",'
    assert content.startswith(opening, 8)
    closing += b" " * (-len(field + BLANK + closing) % 8)  # the tensors stay aligned
    length = int.from_bytes(content[:8], "little") + len(field + BLANK + closing)
    return length.to_bytes(8, "little") + opening + field, closing + content[8 + len(opening) :]


ROOM: dict[str, Callable[[bytes], Halves]] = {
    **dict.fromkeys(("html", "htm", "markdown", "svg"), _in_markup),
    **dict.fromkeys(("jpg", "jpeg"), _in_jpeg),
    "latex": _in_latex,
    "json": _in_json,
    "pdf": _in_pdf,
    "png": _in_png,
    "onnx": _in_onnx,
    "safetensors": _in_safetensors,
}


def marked(content: bytes, kind: str) -> bytes:
    return _sealed(*ROOM[kind](content))


def is_unchanged(path: Path) -> bool | None:
    """None if the file has no mark."""
    with path.open("rb") as file:
        starts = []
        for offset in (0, max(0, path.stat().st_size - NEAR_AN_END)):
            file.seek(offset)
            starts += [offset + found.start() for found in MARK.finditer(file.read(NEAR_AN_END))]
    if not starts:
        return None
    content = path.read_bytes()
    return any(content == _sealed(content[:at], content[at + len(BLANK) :]) for at in starts)


def _sealed(before: bytes, after: bytes) -> bytes:
    def around(mark: bytes) -> bytes:
        if before.startswith(PNG_SIGNATURE):
            return b"".join([before, mark, zlib.crc32(PNG_TEXT + mark).to_bytes(4), after[4:]])
        return b"".join([before, mark, after])

    return around(PREFIX + hashlib.sha256(around(BLANK)).hexdigest().encode())
