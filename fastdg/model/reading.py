"""Reads any number of files as a model's evaluation does, and holds only a few batches of them at a time."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fastdg.common.errors import MOST_NAMED
from fastdg.data.images import Unreadable, open_rgb
from fastdg.data.pixels import OFF_SCALE, contents_of
from fastdg.models.classifier import Classifier
from fastdg.run.model_file import frame_of
from fastdg.runtime.transfer import upload

log = logging.getLogger(__name__)


def image_batches(
    model: Classifier, paths: Iterable[str], size: int, skipped: set[str] | None = None
) -> Iterator[tuple[list[str], Tensor]]:
    """The paths that could be read, and their images on the model's device. `skipped` are not warned of again."""
    images = _decoded(model, paths, 2 * size, skipped)
    while batch := list(islice(images, size)):
        yield [path for path, _ in batch], upload(torch.stack([image for _, image in batch]), model.head.weight.device)


def _decoded(
    model: Classifier, paths: Iterable[str], ahead: int, skipped: set[str] | None
) -> Iterator[tuple[str, Tensor]]:
    frame = frame_of(model)

    doubted = Counter[str]()

    def decode(path: str) -> Tensor:
        dimmest = 256 if model.dimmest is None else model.dimmest
        if why := contents_of(path).misread(model.pixels, model.pixel_range, dimmest):
            cure = ". --pixel-range gives the values of black and white, as in 0,4095" * (why == OFF_SCALE)
            if model.dimmest is not None:
                raise Unreadable(f"it {why}{cure}")
            doubted[why] += 1
            if doubted[why] <= MOST_NAMED:
                log.warning("%s %s%s", path, why, cure)
        image = frame.picture(open_rgb(path, model.pixels, model.pixel_range))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    remaining = (path for path in paths if path not in (skipped or ()))
    pending: deque[tuple[str, Future[Tensor]]] = deque()
    with ThreadPoolExecutor() as pool:
        while True:
            pending.extend((path, pool.submit(decode, path)) for path in islice(remaining, ahead - len(pending)))
            if not pending:
                return
            path, decoding = pending.popleft()
            try:
                yield path, decoding.result()
            except Unreadable as error:
                log.warning("skipped %s: %s", path, error)
                if skipped is not None:
                    skipped.add(path)
