"""The loader for machines without DALI: Pillow in threads, and nvJPEG through torchvision when there is a GPU."""

import logging
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor

from fastdg.data.images import Encoding, open_rgb
from fastdg.data.index import Index, Ints
from fastdg.data.plan import Request
from fastdg.errors import first_line
from fastdg.ranks import EVERY_RANK
from fastdg.transfer import upload

log = logging.getLogger(__name__)

BATCHES_AHEAD = 2


class TorchLoader:
    name = "torch"

    def __init__(self, index: Index, size: int, threads: int, device: torch.device) -> None:
        self.index, self.size, self.device = index, size, device
        self.jpeg_on_device = device.type == "cuda"
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="fastdg-load")

    def load(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Tensor]]:
        pending: deque[tuple[Request, list[Future[Tensor]]]] = deque()
        for request in requests:
            pending.append((request, list(map(self._submit, request.rows, request.boxes))))
            if len(pending) > BATCHES_AHEAD:
                yield self._finish(*pending.popleft())
        while pending:
            yield self._finish(*pending.popleft())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _submit(self, row: int, box: Ints) -> Future[Tensor]:
        on_device = self.jpeg_on_device and self.index.encoding[row] == Encoding.JPEG
        return self._pool.submit(self._read if on_device else self._decode_on_host, row, box)

    def _read(self, row: int, box: Ints) -> Tensor:
        try:
            return torch.frombuffer(bytearray(Path(self.index.path(row)).read_bytes()), dtype=torch.uint8)
        except (OSError, ValueError):  # gone or emptied since it was indexed, which the other path explains
            return self._decode_on_host(row, box)

    def _decode_on_host(self, row: int, box: Ints) -> Tensor:
        left, top, width, height = box.tolist()
        crop = open_rgb(self.index.path(row)).crop((left, top, left + width, top + height))
        resized = crop.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1)

    def _finish(self, request: Request, futures: list[Future[Tensor]]) -> tuple[Request, Tensor]:
        parts = [future.result() for future in futures]
        encoded = [i for i, part in enumerate(parts) if part.ndim == 1]
        images: dict[int, Tensor] = {}
        if encoded:
            try:
                crops = self._decode_on_device([parts[i] for i in encoded], request.boxes[encoded])
                images = dict(zip(encoded, crops, strict=True))
            except (RuntimeError, AttributeError) as error:  # a JPEG that nvJPEG lacks, or a torchvision without it
                if self.jpeg_on_device:
                    message = "JPEG decoding on %s failed (%s). Using Pillow from here on."
                    log.warning(message, self.device, first_line(error), extra=EVERY_RANK)
                self.jpeg_on_device = False
                return self._finish(request, list(map(self._submit, request.rows, request.boxes)))
        if rest := [i for i in range(len(parts)) if i not in images]:
            decoded = upload(torch.stack([parts[i] for i in rest]), self.device)
            images |= zip(rest, decoded.unbind(), strict=True)
        return request, torch.stack([images[i] for i in range(len(parts))])

    def _decode_on_device(self, files: list[Tensor], boxes: Ints) -> list[Tensor]:
        with warnings.catch_warnings(action="ignore"):  # deprecated in torchvision 0.29; the caller copes without it
            images = torchvision.io.decode_jpeg(files, mode=torchvision.io.ImageReadMode.RGB, device=self.device)
        crops = []
        for image, (left, top, width, height) in zip(images, boxes.tolist(), strict=True):
            crop = image[None, :, top : top + height, left : left + width].float()
            crops.append(F.interpolate(crop, (self.size, self.size), mode="bilinear", antialias=True))
        return list(torch.cat(crops).round().to(torch.uint8).unbind())
