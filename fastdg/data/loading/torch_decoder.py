"""For machines without DALI: nvJPEG through torchvision. On a CPU it takes no file, and Pillow reads them all."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torchvision
from torch import Tensor

from fastdg.data.index.headers import Encoding
from fastdg.data.loading.requests import DecodeTask
from fastdg.kernels.resize import resize_crops

BATCHES_AHEAD = 2


class TorchDecoder:
    """It decodes in a thread and on a stream of its own, so training waits for neither.

    nvJPEG writes on yet another stream, into memory that torch takes from the caller's. If the caller's stream still
    had work queued on that memory, the two would overwrite each other with no error (pytorch/vision PR 9606).
    """

    def __init__(self, pool: Executor, device: torch.device) -> None:
        self.pool, self.device = pool, device
        self.takes: tuple[Encoding, ...] = (Encoding.JPEG,) if device.type == "cuda" else ()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="fastdg-decode")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def decode(self, tasks: Iterator[DecodeTask]) -> Iterator[Tensor]:
        pending: deque[Future[Tensor]] = deque()
        for task in tasks:
            reads = [self.pool.submit(_read, path) for path in task.paths]
            pending.append(self._thread.submit(self._decode_apart, reads, task))
            if len(pending) > BATCHES_AHEAD:
                yield self._hand_over(pending.popleft().result())
        while pending:
            yield self._hand_over(pending.popleft().result())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _decode_apart(self, reads: list[Future[Tensor]], task: DecodeTask) -> Tensor:
        if not reads:
            return torch.empty(0)
        files = [read.result() for read in reads]
        if self._stream is None:
            return self._decode(files, task)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                return self._decode(files, task)
            finally:
                self._stream.synchronize()  # the crops are now complete, and the stream is idle for the next batch

    def _decode(self, files: list[Tensor], task: DecodeTask) -> Tensor:
        # Deprecated in torchvision 0.29. The loader copes without it.
        images = torchvision.io.decode_jpeg(files, mode=torchvision.io.ImageReadMode.RGB, device=self.device)
        return resize_crops(images, task.boxes.tolist(), task.places.tolist(), task.canvas)

    def _hand_over(self, crops: Tensor) -> Tensor:
        if crops.is_cuda:  # or the next batch could take this memory while the reader's work on it is still queued
            crops.record_stream(torch.cuda.current_stream(self.device))
        return crops


def _read(path: str) -> Tensor:
    return torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)
