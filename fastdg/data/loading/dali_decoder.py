"""Read, decode, crop and resize in DALI: with nvJPEG on a GPU, and the same graph on the CPU."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, types
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fastdg.common.errors import first_line
from fastdg.data.frame import Frame
from fastdg.data.index.headers import Encoding
from fastdg.data.loading.requests import BLANK, CannotStart, DecodeTask


def define_graph(pipeline: Any, source: Any, frame: Frame, decoder: str) -> None:
    """`source` gives each batch as `_next_inputs` does. `decoder` is "cpu" or "mixed"."""
    with pipeline:
        paths, corners, shapes, *placing = fn.external_source(source, num_outputs=3 if frame.is_squashed_square else 6)
        files = fn.io.file.read(paths, dont_use_mmap=True)
        # When the decoder refuses a header, its threads outlive the error and crash the process (DALI 2.4). So the
        # files reach it through a reshape to [-1], which waits for an operator that reads the header and fails cleanly.
        heights = fn.peek_image_shape(files, adjust_orientation=False, dtype=types.INT32)[:1]
        # Whole images: asked for a region of a usual JPEG, the GPU's decoder hands the file to the CPU's.
        images = fn.decoders.image(
            fn.reshape(files, shape=math.min(heights, -1)),
            device=decoder,
            output_type=types.RGB,
            adjust_orientation=False,  # the loader turns the crops, if data.pixels asks for that
            jpeg_fancy_upsampling=True,  # as libjpeg does
        )
        # Cropping first keeps the resize from reading pixels outside the crop, as in Pillow.
        crops = fn.slice(images, start=corners, shape=shapes, axes=[1, 0])
        size, start, canvas = placing or ([frame.height, frame.width], None, None)
        resized = fn.resize(crops, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
        if placing:
            resized = fn.slice(resized, start=start, shape=canvas, axes=[0, 1], out_of_bounds_policy="pad")
        pipeline.set_outputs(resized)


class DaliDecoder:
    takes = (Encoding.JPEG, Encoding.PNG)  # it decodes a PNG on the CPU, whatever the device

    def __init__(self, frame: Frame, batch_size: int, threads: int, device: torch.device) -> None:
        self.frame, self.batch_size, self.threads, self.device = frame, batch_size, threads, device
        self._tasks: Iterator[DecodeTask] = iter(())
        self._idle_pipeline: Any = self._build()

    def decode(self, tasks: Iterator[DecodeTask]) -> Iterator[Tensor]:
        self._tasks = tasks
        # A pipeline is used again only if it ran to its end: one that was left midway still holds batches.
        pipeline = self._idle_pipeline or self._build()
        self._idle_pipeline = None
        while True:
            try:
                # With no stream given, a batch is complete when `run` returns, so any stream may read it.
                (images,) = pipeline.run()
            except StopIteration:
                pipeline.reset()
                self._idle_pipeline = pipeline
                return
            # `contiguous` copies, so nothing outlives this line in DALI's memory, and no graph ever reads from there.
            # DALI keeps a buffer that it has lent until the device has done all the work queued by then.
            yield from_dlpack(images.as_tensor()).permute(0, 3, 1, 2).contiguous()

    def close(self) -> None:
        self._idle_pipeline = None

    def _build(self) -> Any:
        on_gpu = self.device.type == "cuda"
        try:
            pipeline = Pipeline(self.batch_size, self.threads, device_id=self.device.index if on_gpu else None)
            define_graph(pipeline, self._next_inputs, self.frame, "mixed" if on_gpu else "cpu")
            pipeline.build()
        except Exception as error:  # a driver too old for this build, a missing library: no common error type
            raise CannotStart(first_line(error)) from error
        return pipeline

    def _next_inputs(self) -> list[Any]:
        """The paths, and each crop's corner and shape. Then its new size, the canvas's corner from there, and shape."""
        paths, boxes, places, canvas = next(self._tasks)
        if not paths:  # DALI takes no empty batch
            paths, boxes, places = [BLANK], np.array([[0, 0, 1, 1]]), np.array([[0, 0, 1, 1]])
        encoded = [np.frombuffer(os.fsencode(path), np.uint8) for path in paths]
        inputs: list[Any] = [encoded, boxes[:, :2].astype(np.int32), boxes[:, 2:].astype(np.int32)]
        if not self.frame.is_squashed_square:  # these three have the height first
            inputs += [places[:, [3, 2]].astype(np.float32, order="C"), -places[:, [1, 0]].astype(np.int32, order="C")]
            inputs.append(np.tile(np.array(canvas, np.int32), (len(paths), 1)))
        return inputs
