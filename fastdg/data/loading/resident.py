"""Keeps whole decoded images on the device, and cuts each crop from there. After that, no file is read again."""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.index import Index, Ints
from fastdg.data.loading.kept_images import KeptImages
from fastdg.data.loading.loader import Loaded, Loader
from fastdg.data.loading.requests import Request
from fastdg.kernels.resize import resize_crops
from fastdg.runtime.device import Runtime
from fastdg.runtime.memory import spare_memory

log = logging.getLogger(__name__)

SOURCES, RESIDENT, DECODED = "sources", "resident", "decoded"  # the part's name in `Ways`, and its two ways
SHARE = 1 / 3  # of the spare memory. Evaluation and its cache need the rest
MOST = 2 / 3  # if the user, or the run before it was resumed, has chosen to keep them
FILES_AT_ONCE = 256  # that are queued for the threads. A signal is heard between two such lots


def choose_resident(config: DataConfig, index: Index, rows: Ints, runtime: Runtime, for_step: int) -> bool:
    """Whether these images are kept on the device. A resumed run keeps to its way, unless they no longer fit."""
    needed, taken = 3 * int(index.pixels(rows).sum()), runtime.ways.taken
    wanted = taken.get(SOURCES) == RESIDENT if config.resident == "auto" else bool(config.resident)
    is_open = config.resident == "auto" and SOURCES not in taken and runtime.device.type == "cuda"
    room = min(runtime.ranks.from_each(spare_memory(runtime.device, SHARE if is_open else MOST, for_step)))
    if wanted and needed > room:
        sizes = f"the decoded sources take {needed / 1e9:,.1f} GB, and this device can spare {room / 1e9:,.1f} GB"
        if config.resident is True:
            raise UserError(f"{sizes}. Set data.resident=auto.")
        log.warning("%s, so from here on the run decodes them at every step", sizes)
    taken[SOURCES] = RESIDENT if (wanted or is_open) and needed <= room else DECODED
    return taken[SOURCES] == RESIDENT


class ResidentLoader:
    def __init__(self, loader: Loader, rows: Ints, check_signals: Callable[[], None] = lambda: None) -> None:
        """Decodes `rows` with Pillow, which takes every kind of file, in the threads of `loader`."""
        self.index, self.device, self._frame = loader.index, loader.device, loader.frame
        lengths = 3 * self.index.pixels(rows)
        self._starts = np.full(len(self.index.files), -1)
        self._starts[rows] = lengths.cumsum() - lengths
        self._pixels = torch.empty(int(lengths.sum()), dtype=torch.uint8, device=self.device)
        self._is_bad = np.zeros(len(self.index.files), bool)
        images = KeptImages(loader)

        def keep(row: int) -> Tensor:
            return self._image(row).copy_(torch.from_numpy(images.pixels(row)).permute(2, 0, 1))

        with tracked("decoding the sources", len(rows), "images") as advance:
            for start in range(0, len(rows), FILES_AT_ONCE):
                images.look_for_room()
                lot = {row: loader.pool.submit(keep, row) for row in rows[start : start + FILES_AT_ONCE].tolist()}
                for row, kept in lot.items():
                    if loader.unless_bad(row, kept) is None:
                        self._is_bad[row] = True
                        self._image(row).zero_()
                advance(len(lot))
                check_signals()

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        """One upload and one launch for each, on the reader's stream, so there is nothing to work ahead on."""
        frame = self._frame
        for request in requests:
            shown = frame.shown(request.boxes)
            images = [self._image(row) for row in request.rows.tolist()]
            crops = resize_crops(images, shown.tolist(), frame.places(shown).tolist(), (frame.height, frame.width))
            yield Loaded(request, crops.contiguous(), np.flatnonzero(self._is_bad[request.rows]).tolist())

    def load_one(self, row: int, box: Ints) -> Tensor | None:
        (loaded,) = self.load([Request(np.array([row]), box[None])])
        return None if loaded.failed else loaded.images[0]

    def _image(self, row: int) -> Tensor:
        """A view [3, H, W] of pixels that lie as Pillow gave them."""
        width, height = self.index.size[row].tolist()
        return self._pixels.as_strided((3, height, width), (1, 3 * width, 3), int(self._starts[row]))
