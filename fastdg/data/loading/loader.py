"""Turns requests into images. A fast decoder takes the files that it can, and Pillow the rest. Bad ones are skipped."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastdg.common.errors import UserError, first_line, is_out_of_memory
from fastdg.common.processes import cores
from fastdg.config.schema import DataConfig
from fastdg.data.frame import Frame
from fastdg.data.images import Unreadable
from fastdg.data.index import Index, Ints
from fastdg.data.index.headers import Encoding, read_header
from fastdg.data.loading.bad_files import BadFiles
from fastdg.data.loading.requests import CannotStart, DecodeTask, Request
from fastdg.data.loading.torch_decoder import TorchDecoder
from fastdg.runtime.ranks import EVERY_RANK
from fastdg.runtime.transfer import upload

log = logging.getLogger(__name__)

MOST_THREADS = 16
MOST_DECODED = 2**26  # pixels in one task, which a fast decoder holds at their full size: 200 MB
MOST_UNEXPLAINED = 5  # failures of the fast decoder in a row, before Pillow takes over
# The EXIF orientations that need each move from stored to upright. The axes are swapped first.
SWAPPED, MIRRORED_ACROSS, MIRRORED_DOWN = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)


class Decoder(Protocol):
    @property
    def takes(self) -> tuple[Encoding, ...]: ...

    def decode(self, tasks: Iterator[DecodeTask]) -> Iterator[Tensor]:
        """Works a few tasks ahead of its reader. What it gives for an empty task is not used."""

    def close(self) -> None: ...


class Loaded(NamedTuple):
    request: Request
    images: Tensor  # uint8 [B, 3, H, W] on the device: the crops, in the frame
    failed: list[int]  # the positions whose files could not be read. Their images are black


class Source(Protocol):
    """A `Loader`, or something around one."""

    @property
    def device(self) -> torch.device: ...

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]: ...


class _PendingBatch(NamedTuple):
    request: Request
    fast: Ints  # positions
    tasks: int  # how many the fast decoder gets for them
    by_pillow: dict[int, Future[Tensor]]


class Loader:
    def __init__(
        self,
        name: str,
        index: Index,
        config: DataConfig,
        batch_size: int,
        device: torch.device,
        bad: BadFiles | None = None,
    ) -> None:
        """`name` is the backend's, and `batch_size` the most images that one request may hold."""
        self.name, self.index, self.device = name, index, device
        self.frame = Frame.of(config.image_size, config.fit)
        self.bad = bad or BadFiles(index, config)
        threads = config.threads or _default_threads()
        self.pool = ThreadPoolExecutor(threads, thread_name_prefix="fastdg-load")
        self.decoder: Decoder = TorchDecoder(self.pool, device)
        self._insists_on_dali = config.backend == "dali"
        if name == "dali":
            from fastdg.data.loading.dali_decoder import DaliDecoder

            try:
                self.decoder = DaliDecoder(self.frame, batch_size, threads, device)
            except CannotStart as error:
                self._do_without_dali(error)
        self._left_to_pillow: set[int] = set()
        self._unexplained = 0

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        """Works ahead of its reader."""
        remaining: Iterator[Request] = iter(requests)
        while True:
            pending: deque[_PendingBatch] = deque()
            decoded = self.decoder.decode(task for request in remaining for task in self._begin(request, pending))
            while True:
                try:
                    pieces = [next(decoded)]
                    pieces += islice(decoded, pending[0].tasks - 1)
                except StopIteration:
                    return
                except CannotStart as error:  # DALI builds a new pipeline after one has failed
                    self._do_without_dali(error)
                    break
                except Exception as error:  # it seldom says which file it was
                    if is_out_of_memory(error) or not any(len(work.fast) for work in pending):
                        raise
                    self._blame(pending, error)
                    break
                if len(pending[0].fast):
                    self._unexplained = 0
                yield self._finish(pending.popleft(), pieces)
            remaining = chain([work.request for work in pending], remaining)

    def turn_to(self, index: Index, bad: BadFiles) -> None:
        """From here on, rows are those of another index. The decoder, which is slow to start, stays."""
        self.index, self.bad, self._left_to_pillow = index, bad, set()

    def load_one(self, row: int, box: Ints) -> Tensor | None:
        """At once, with Pillow."""
        image = self.unless_bad(row, self.pool.submit(self._by_pillow, row, box))
        return None if image is None else upload(image.contiguous(), self.device)

    def on_gpu(self, rows: Ints) -> NDArray[np.bool_]:
        """Which of these files the GPU decodes."""
        is_jpeg: NDArray[np.bool_] = self.index.headers["encoding"][rows] == Encoding.JPEG
        return is_jpeg & self.is_fast(rows) & (self.device.type == "cuda")

    def open_whole(self, row: int) -> Image.Image:
        """Raises `Unreadable`."""
        image = self.index.picture(row)
        if list(image.size) != self.index.size[row].tolist():
            raise Unreadable("it has changed since the run began")
        return image

    def unless_bad(self, row: int, future: Future[Tensor]) -> Tensor | None:
        try:
            return future.result()
        except Unreadable as error:
            self.bad.add(row, str(error))
            return None

    def close(self) -> None:
        self.decoder.close()
        self.pool.shutdown(cancel_futures=True)

    def _do_without_dali(self, error: CannotStart) -> None:
        problem = f"DALI cannot build its pipeline ({error})"
        if self._insists_on_dali:
            raise UserError(f"{problem}. Check that its build suits your driver, or set data.backend=torch.") from None
        log.warning("%s. Using the torch loader.", problem, extra=EVERY_RANK)
        self.decoder = TorchDecoder(self.pool, self.device)
        self.name = "torch"

    def is_fast(self, rows: Ints) -> NDArray[np.bool_]:
        """Which of these files the fast decoder takes."""
        headers = self.index.headers[rows]
        is_fast: NDArray[np.bool_] = np.isin(headers["encoding"], self.decoder.takes)
        is_fast &= (self.index.pixels(rows) <= MOST_DECODED) & ~np.isin(rows, list(self._left_to_pillow))
        return is_fast & ~headers["deep"] if self.index.pixel_range else is_fast

    def _begin(self, request: Request, pending: deque[_PendingBatch]) -> list[DecodeTask]:
        rows, headers, is_fast = request.rows.tolist(), self.index.headers[request.rows], self.is_fast(request.rows)
        fast, slow = np.flatnonzero(is_fast), np.flatnonzero(~is_fast).tolist()
        by_pillow = {i: self.pool.submit(self._by_pillow, rows[i], request.boxes[i]) for i in slow}
        runs = _bounded(self.index.pixels(request.rows[fast]))
        pending.append(_PendingBatch(request, fast, len(runs), by_pillow))
        frame, orientations = self.frame, headers["orientation"][fast]
        shown, canvas = frame.shown(request.boxes[fast]), (frame.height, frame.width)
        if np.isin(orientations, SWAPPED).any():  # only a square can hold both standing and lying images
            canvas = max(canvas), max(canvas)
        boxes = _stored_boxes(shown, headers["size"][fast], orientations)
        places = _stored_boxes(frame.places(shown), np.array(canvas[::-1]), orientations)
        paths = [self.index.path(rows[i]) for i in fast]
        return [DecodeTask(paths[run], boxes[run], places[run], canvas) for run in runs]

    def _finish(self, work: _PendingBatch, pieces: list[Tensor]) -> Loaded:
        rows, height, width = work.request.rows, self.frame.height, self.frame.width
        parts = []
        if len(work.fast):
            decoded = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            upright = _upright(decoded, self.index.headers["orientation"][rows[work.fast]])
            parts.append(upright[:, :, :height, :width].contiguous())
        if not work.by_pillow:
            return Loaded(work.request, parts[0], [])
        results = {i: self.unless_bad(int(rows[i]), future) for i, future in work.by_pillow.items()}
        black = torch.zeros(3, height, width, dtype=torch.uint8)
        images = upload(torch.stack([black if image is None else image for image in results.values()]), self.device)
        if parts:
            order = np.concatenate([work.fast, list(results)]).argsort()
            images = torch.cat([*parts, images]).index_select(0, upload(order, self.device))
        return Loaded(work.request, images, [i for i, image in results.items() if image is None])

    def _by_pillow(self, row: int, box: Ints) -> Tensor:
        return torch.from_numpy(np.array(self.frame.picture(self.open_whole(row), box))).permute(2, 0, 1)

    def _blame(self, pending: deque[_PendingBatch], error: Exception) -> None:
        """Leaves to Pillow, from now on, the files that may have stopped the fast decoder."""
        suspects = list({int(row) for work in pending for row in work.request.rows[work.fast]})
        is_sound = self.pool.map(self._is_sound, suspects)
        guilty = [row for row, sound in zip(suspects, is_sound, strict=True) if not sound]
        self._left_to_pillow.update(guilty or suspects)
        if guilty:
            return
        self._unexplained += 1
        taken = f"those {len(suspects)} files"
        if self._unexplained >= MOST_UNEXPLAINED:
            self.decoder.close()
            self.decoder = TorchDecoder(self.pool, self.device)
            self.decoder.takes = ()
            self.name = "torch"
            taken = "every file"
        message = "the fast decoder failed on files that Pillow can read (%s). Pillow reads %s from here on"
        log.warning(message, first_line(error), taken, extra=EVERY_RANK)

    def _is_sound(self, row: int) -> bool:
        try:
            self._by_pillow(row, np.array([0, 0, 1, 1]))
            now = read_header(self.index.path(row), self.index.plain)
            return bool(now.content == self.index.headers["content"][row])
        except Unreadable:
            return False


def choose_backend(wanted: str) -> str:
    if wanted == "torch":
        return wanted
    try:
        import nvidia.dali  # noqa: F401
    except (ImportError, OSError) as error:
        build = "nvidia-dali-cuda120" if (torch.version.cuda or "").startswith("12") else "nvidia-dali-cuda130"
        problem = f"DALI cannot be imported ({first_line(error)}). On Linux, `pip install {build}` provides it"
        if wanted == "dali":
            raise UserError(f"{problem}; or set data.backend=torch.") from None
        log.warning("%s. Using the torch loader.", problem)
        return "torch"
    return "dali"


def _default_threads() -> int:
    return max(1, min(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MOST_THREADS))


def _bounded(pixels: Ints) -> list[slice]:
    """Runs of images that hold no more than MOST_DECODED pixels each. There is always one, even if it is empty."""
    starts, held = [0], 0
    for position, count in enumerate(pixels.tolist()):
        held += count
        if held > MOST_DECODED:
            starts.append(position)
            held = count
    return list(map(slice, starts, [*starts[1:], len(pixels)]))


def _stored_boxes(boxes: Ints, upright_sizes: Ints, orientations: Ints) -> Ints:
    """Where the boxes lie in the images as stored. A fast decoder crops those, and only the small result is turned."""
    corner, shape = boxes[:, :2], boxes[:, 2:]
    mirrored = np.stack([np.isin(orientations, MIRRORED_ACROSS), np.isin(orientations, MIRRORED_DOWN)], axis=1)
    boxes = np.concatenate([np.where(mirrored, upright_sizes - corner - shape, corner), shape], axis=1)
    return np.where(np.isin(orientations, SWAPPED)[:, None], boxes[:, [1, 0, 3, 2]], boxes)


def _upright(images: Tensor, orientations: Ints) -> Tensor:
    """`images` are square if any of them has to swap its axes."""
    if (orientations == 1).all():
        return images
    # The same few launches however many orientations a batch holds.
    turns = np.stack([np.isin(orientations, each) for each in (SWAPPED, MIRRORED_ACROSS, MIRRORED_DOWN)])
    swapped, across, down = upload(turns, images.device)[:, :, None, None, None]
    if images.shape[2] == images.shape[3]:
        images = torch.where(swapped, images.transpose(2, 3), images)
    images = torch.where(across, images.flip(3), images)
    return torch.where(down, images.flip(2), images).contiguous()
