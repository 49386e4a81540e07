"""Loads any number of images that have no index. A few batches of them at a time get a small one, for the `Loader`."""

import logging
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import compress, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg.common.errors import MOST_NAMED, UserError
from fastdg.config.schema import DataConfig
from fastdg.data.images import Unreadable
from fastdg.data.in_memory.images import as_files
from fastdg.data.in_memory.unpacking import each_image
from fastdg.data.index import Index
from fastdg.data.index.files import Files
from fastdg.data.index.headers import HEADER, Encoding, Header, read_header
from fastdg.data.loading.bad_files import BadFiles
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.loading.requests import BLANK, evaluation_requests
from fastdg.data.pixels import OFF_SCALE, Contents, Span, contents_of

log = logging.getLogger(__name__)

BATCHES = 16  # that share an index
GIVE_RANGE = ". --pixel-range, or pixel_range in Python, gives the values of black and white, as in 0,4095"
CLIPPED = "has over 8 bits, which a model with data.pixels=plain does not read"


class Streamed(NamedTuple):
    """Each field has a row for every image that was given, whether it could be read or not."""

    paths: list[str | None]  # None for an image in memory
    images: Tensor  # as in `Loaded`
    errors: list[str | None]  # why a file could not be read


class _Noted(BadFiles):
    def add(self, row: int, reason: str) -> None:
        self.reasons[row] = reason


class Stream:
    def __init__(self, config: DataConfig, dimmest: int | None, device: torch.device) -> None:
        """`dimmest` is the model's. Without it, a file that may be misread gets only a warning."""
        self.config, self.dimmest, self.device = config, dimmest, device
        self.skipped: set[str | None] = set()  # by `readable`
        self._doubted = Counter[str]()

    def batches(self, images: Any, size: int) -> Generator[Streamed]:
        """Names each file that cannot be read, and raises at the end if there was no other."""
        is_container = isinstance(images, Sized) and not isinstance(images, str) and getattr(images, "ndim", 1) > 0
        is_any_read, example = is_container and not len(images), ""  # an empty one is no mistake
        for batch in self._batches(each_image(images), size):
            for path, error in zip(batch.paths, batch.errors, strict=True):
                if error:
                    log.warning("skipped %s: %s", path, error)
                    example = example or f" One is {path}: {error}."
            is_any_read |= not all(batch.errors)
            yield batch
        if not is_any_read:
            raise UserError(f"there is no image that can be read in those paths.{example}")

    def readable(self, paths: Iterable[str], size: int) -> Iterator[tuple[list[str], Tensor]]:
        """The batches without the files that cannot be read, which a later pass does not try again."""
        for given, images, errors in self.batches((path for path in paths if path not in self.skipped), size):
            self.skipped.update(compress(given, errors))
            if rows := [row for row, error in enumerate(errors) if not error]:
                yield [str(given[row]) for row in rows], images[rows] if any(errors) else images

    def index_of(self, paths: Iterable[str]) -> Index:
        """Of those files that can be read, under their absolute paths. It names the others."""
        files = [str(Path(path).absolute()) for path in paths]
        with ThreadPoolExecutor() as pool:
            found = dict(zip(files, pool.map(self._examined, files, files), strict=True))
        for path, (_, why) in found.items():
            if why:
                log.warning("skipped %s: %s", path, why)
        if not (headers := {path: header for path, (header, why) in found.items() if not why}):
            raise UserError("there is no image that can be read in those paths.")
        return self._index(list(headers), headers.values())

    def _batches(self, images: Iterator[Any], size: int) -> Iterator[Streamed]:
        backend, done = choose_backend(self.config.backend), 0
        loader = Loader(backend, self._index([], []), self.config, size, self.device)
        with TemporaryDirectory(prefix="fastdg-") as folder, closing(loader):
            while files := as_files(islice(images, BATCHES * size), Path(folder), done, self._on_its_scale):
                paths = [None if file.startswith(folder) else file for file in files]
                headers, reasons = zip(*loader.pool.map(self._examined, files, paths), strict=True)
                for row, why in enumerate(reasons):
                    if why and not paths[row]:
                        raise UserError(f"image {done + row} cannot be read: {why}.")
                index = self._index([BLANK if why else file for file, why in zip(files, reasons, strict=True)], headers)
                loader.turn_to(index, bad := _Noted(index, self.config))
                for request, pixels, _ in loader.load(evaluation_requests(index, np.arange(len(files)), size)):
                    rows = request.rows.tolist()
                    errors = [reasons[row] or bad.reasons.get(row) for row in rows]
                    yield Streamed([paths[row] for row in rows], pixels, errors)
                done += len(files)

    def _examined(self, file: str, path: str | None) -> tuple[Header, str]:
        """Its header, or else that of a stand-in and the reason why the model must not read it."""
        pixels = self.config.pixels
        try:
            header = read_header(file, pixels == "plain")
            if header.deep and pixels == "plain" and not path:
                raise Unreadable(f"it {CLIPPED}{GIVE_RANGE}")
            is_usual = header.encoding in (Encoding.JPEG, Encoding.PNG) and not header.deep
            if not is_usual and (why := self._misreading(contents_of(file), pixels)):
                if self.dimmest is not None or not path:
                    raise Unreadable(f"it {why}")
                self._doubted[why] += 1
                if self._doubted[why] <= MOST_NAMED:
                    log.warning("%s %s", path, why)
        except Unreadable as error:
            return read_header(BLANK, plain=True), str(error)
        return header, ""

    def _on_its_scale(self, values: NDArray[Any]) -> NDArray[Any]:
        """With a range, deep values are in the sensor's unit, as in a file. 16 bits are left to the file's reader."""
        is_left = values.itemsize == 1 or (values.dtype == np.uint16 and self.config.pixels != "plain")
        if is_left or not self.config.pixel_range:
            return values
        values, (black, white) = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0), self.config.pixel_range
        if why := self._misreading(Contents(Span(values.min(), values.max(), 1), 1, False), "viewer"):
            raise UserError(f"an image {why}.")
        return np.asarray(((values - black) * (255 / (white - black))).clip(0, 255).round(), np.uint8)

    def _misreading(self, contents: Contents, pixels: str) -> str:
        why = contents.misread(pixels, self.config.pixel_range, 256 if self.dimmest is None else self.dimmest)
        return why + GIVE_RANGE * (why == OFF_SCALE)

    def _index(self, files: list[str], headers: Any) -> Index:
        """Of one domain and one class, neither of which has a name."""
        zeros = np.zeros(len(files), np.int32)
        return Index(
            root=Path(),
            layout="",
            reading=self.config.pixels,
            pixel_range=self.config.pixel_range,
            domains=[""],
            classes=[""],
            files=Files.of(files),
            domain=zeros,
            label=zeros,
            part=zeros,
            group=zeros,
            headers=np.array(list(headers), HEADER),
        )
