"""For machines without DALI: nvJPEG through torchvision. On a CPU it takes no file, and Pillow reads them all."""

import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from fastdg.data.headers import Encoding
from fastdg.data.index import Ints
from fastdg.data.plan import Job

BATCHES_AHEAD = 2


class TorchDecoder:
    def __init__(self, size: int, pool: Executor, device: torch.device) -> None:
        self.size, self.pool, self.device = size, pool, device
        self.takes: tuple[Encoding, ...] = (Encoding.JPEG,) if device.type == "cuda" else ()

    def decode(self, jobs: Iterator[Job]) -> Iterator[Tensor]:
        pending: deque[tuple[list[Future[Tensor]], Ints]] = deque()
        for paths, boxes in jobs:
            pending.append(([self.pool.submit(_read, path) for path in paths], boxes))
            if len(pending) > BATCHES_AHEAD:
                yield self._decode(*pending.popleft())
        while pending:
            yield self._decode(*pending.popleft())

    def close(self) -> None:
        pass

    def _decode(self, reads: list[Future[Tensor]], boxes: Ints) -> Tensor:
        if not reads:
            return torch.empty(0)
        files = [read.result() for read in reads]
        with warnings.catch_warnings(action="ignore"):  # deprecated in torchvision 0.29; the loader copes without it
            images = torchvision.io.decode_jpeg(files, mode=torchvision.io.ImageReadMode.RGB, device=self.device)
        crops = []
        for image, (left, top, width, height) in zip(images, boxes.tolist(), strict=True):
            crop = image.narrow(1, top, height).narrow(2, left, width)[None].float()  # raises if the file has shrunk
            crops.append(F.interpolate(crop, (self.size, self.size), mode="bilinear", antialias=True))
        return torch.cat(crops).round().to(torch.uint8)


def _read(path: str) -> Tensor:
    return torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)
