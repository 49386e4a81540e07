"""What the index knows of each file, without decoding it. Pillow defines the pixels, so a fast decoder gets only the
kinds of file on which the two agree.
"""

import hashlib
import os
import stat
import zlib
from enum import IntEnum
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastdg.data.depth import is_deep
from fastdg.data.images import JPEG_END, Unreadable, open_image, open_rgb, orientation_of, pages_of, reading
from fastdg.data.index.files import Files
from fastdg.data.index.workers import for_each_file, in_chunks

Headers = NDArray[Any]

PNG_END = b"IEND\xaeB`\x82"
HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # the markers of a baseline, an extended and a progressive JPEG
OTHER_FRAMES = (0xC3, 0xC5, 0xC6, 0xC7, 0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF)  # lossless, hierarchical or arithmetic
USUAL_SAMPLINGS = ((1, 1), (2, 1), (2, 2), (1, 2), (4, 1), (4, 2))  # 4:4:4, 4:2:2, 4:2:0, 4:4:0, 4:1:1 and 4:1:0
TAIL = 4096  # bytes
NO_STAMP = -1  # Python's hash never gives it


class Encoding(IntEnum):
    JPEG = 0  # whole, colour or grey, and of a kind that nvJPEG decodes
    PNG = 1  # whole, opaque, and colour or grey
    OTHER = 2  # left to Pillow
    TRUNCATED = 3  # a JPEG, of which Pillow reads the first part


class Header(NamedTuple):
    size: tuple[int, int]  # of the upright image
    encoding: Encoding
    orientation: int
    deep: bool  # whether it has more than 8 bits a channel
    pages: int  # of full size
    digest: int  # of its length and its last bytes, by which the oldest runs know their files
    content: int  # a hash of all its bytes


HEADER = np.dtype({"names": Header._fields, "formats": ["(2,)<i4", "u1", "u1", "?", "u1", "<i8", "<i8"]})


def read_header(path: str | Path, plain: bool) -> Header:
    """Raises `Unreadable`."""
    with reading():
        status = os.stat(path)  # noqa: PTH116 (making a Path would take as long)
        if not (stat.S_ISREG(status.st_mode) and status.st_size):
            raise Unreadable("an empty file" if stat.S_ISREG(status.st_mode) else "not a file")
        with open(path, "rb") as file, open_image(file) as image:  # noqa: PTH123
            orientation = 1 if plain else orientation_of(image)
            size = image.size[::-1] if orientation >= 5 else image.size
            file.seek(max(0, status.st_size - TAIL))
            tail = file.read()
            digest = (status.st_size % 2**31) << 32 | zlib.crc32(tail)
            file.seek(0)
            content = as_number(hashlib.file_digest(file, "sha256").digest())
            deep, encoding = is_deep(image), _encoding(image, file, tail, path)
            return Header(size, encoding, orientation, deep, len(pages_of(image)), digest, content)


def as_number(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True)


def _encoding(image: Image.Image, file: IO[bytes], tail: bytes, path: str | Path) -> Encoding:
    kind = {"JPEG": Encoding.JPEG, "MPO": Encoding.JPEG, "PNG": Encoding.PNG}.get(image.format or "", Encoding.OTHER)
    simple = image.mode in ("RGB", "L") and "transparency" not in image.info
    simple &= kind != Encoding.JPEG or _suits_nvjpeg(image, file)
    if kind != Encoding.OTHER and not tail.rstrip(b"\0\r\n").endswith(JPEG_END if kind == Encoding.JPEG else PNG_END):
        # Either it is cut short, or something follows it, as a video does in some phones' pictures.
        image.draft(None, (1, 1))
        try:
            image.load()
        except OSError:
            open_rgb(path, "plain")
            return Encoding.TRUNCATED
        simple &= kind == Encoding.JPEG
    return kind if simple else Encoding.OTHER


def _suits_nvjpeg(image: Any, file: IO[bytes]) -> bool:
    """DALI would give any other JPEG to the CPU, with a warning each time. Pillow does not keep the frame's marker."""
    luma, *chroma = ((across, down) for _, across, down, _ in image.layer)
    if chroma and (luma not in USUAL_SAMPLINGS or set(chroma) != {(1, 1)} or image.info.get("adobe_transform") == 0):
        return False
    file.seek(2)
    while len(segment := file.read(4)) == 4 and segment[0] == 0xFF and segment[1] not in OTHER_FRAMES:
        if segment[1] in HUFFMAN_FRAMES:
            return True
        file.seek(int.from_bytes(segment[2:]) - 2, os.SEEK_CUR)
    return False


def stamp_files(root: Path, files: Files) -> NDArray[np.int64]:
    """A number for each file, which changes with its name, length or times. Takes no more than a `stat`."""
    folder = os.path.join(root, "")  # noqa: PTH118

    def stamp(name: str) -> int:
        try:
            status = os.stat(name if os.path.isabs(name) else folder + name)  # noqa: PTH116, PTH117
        except OSError:
            return NO_STAMP
        return hash((zlib.crc32(os.fsencode(name)), status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def stamp_chunk(rows: slice) -> NDArray[np.int64]:
        return np.fromiter(map(stamp, files.between(rows.start, rows.stop)), np.int64)

    return np.concatenate(list(in_chunks("looking for changes", len(files), 4000, stamp_chunk)))


def read_headers(root: Path, files: Files, rows: NDArray[np.int64], plain: bool) -> tuple[Headers, dict[int, str]]:
    """The headers of `rows`, and by row the reason why a file is unreadable."""
    return for_each_file("reading headers", rows, 250, HEADER, lambda row: read_header(files.path(root, row), plain))
