"""Read, decode, crop and resize in DALI: with nvJPEG on a GPU, and the same graph on the CPU."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fastdg.data.images import Encoding, open_rgb
from fastdg.data.index import Index
from fastdg.data.plan import Request
from fastdg.errors import TrainingError


def define_graph(pipeline: Any, source: Any, size: int, decoder: str) -> None:
    """`source` gives each batch's paths, crop corners and crop shapes. `decoder` is "cpu" or "mixed"."""
    with pipeline:
        paths, corners, shapes = fn.external_source(source=source, num_outputs=3)
        # Cropping in the decoder keeps the resize from reading pixels outside the crop, as in Pillow.
        crops = fn.decoders.image_slice(
            fn.io.file.read(paths, dont_use_mmap=True),
            corners,
            shapes,
            device=decoder,
            output_type=types.RGB,
            normalized_anchor=False,
            normalized_shape=False,
            adjust_orientation=False,  # Pillow ignores EXIF, and the index holds Pillow's sizes
            jpeg_fancy_upsampling=True,
        )
        pipeline.set_outputs(fn.resize(crops, size=[size, size], interp_type=types.INTERP_LINEAR, antialias=True))


class DaliLoader:
    name = "dali"

    def __init__(self, index: Index, size: int, batch_size: int, threads: int, device: torch.device) -> None:
        self.index, self.size, self.batch_size, self.threads, self.device = index, size, batch_size, threads, device
        self._copies = TemporaryDirectory(prefix="fastdg-")
        self._requests: Iterator[Request] = iter(())
        self._in_flight: deque[Request] = deque()
        self._idle_pipeline: Any = None

    def load(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Tensor]]:
        self._requests = iter(requests)
        self._in_flight.clear()
        # A pipeline is used again only if it ran to its end: one that was left midway still holds batches.
        pipeline, self._idle_pipeline = self._idle_pipeline or self._build(), None
        while True:
            try:
                # With no stream given, a batch is complete when `run` returns, so any stream may read it.
                (images,) = pipeline.run()
            except StopIteration:
                pipeline.reset()
                self._idle_pipeline = pipeline
                return
            except RuntimeError as error:
                raise self._explain(error) from error
            # Safe with the default executor, which reuses a buffer only after torch's queued work is done with it.
            yield self._in_flight.popleft(), from_dlpack(images.as_tensor()).permute(0, 3, 1, 2).contiguous()

    def close(self) -> None:
        self._idle_pipeline = None
        self._copies.cleanup()

    def _build(self) -> Any:
        on_gpu = self.device.type == "cuda"
        pipeline = Pipeline(self.batch_size, self.threads, device_id=self.device.index if on_gpu else None)
        define_graph(pipeline, self._next_inputs, self.size, "mixed" if on_gpu else "cpu")
        pipeline.build()
        return pipeline

    def _next_inputs(self) -> tuple[Any, Any, Any]:
        request = next(self._requests)
        self._in_flight.append(request)
        paths = [np.frombuffer(os.fsencode(self._decodable(row)), np.uint8) for row in request.rows]
        return paths, request.boxes[:, :2].astype(np.int32), request.boxes[:, 2:].astype(np.int32)

    def _decodable(self, row: int) -> str | Path:
        """The file, or a lossless copy of what Pillow reads in it where DALI would fail or disagree."""
        if self.index.encoding[row] != Encoding.OTHER:
            return self.index.path(row)
        copy = Path(self._copies.name, f"{row}.png")
        if not copy.exists():
            image = open_rgb(self.index.path(row))
            image.info.clear()
            image.save(copy, compress_level=1)
        return copy

    def _explain(self, error: RuntimeError) -> Exception:
        for request in self._in_flight:
            for row in request.rows:
                open_rgb(self.index.path(row))  # raises with the file's name, which DALI often leaves out
        return TrainingError(f"DALI failed on images that Pillow can read; data.backend=torch avoids it.\n{error}")
