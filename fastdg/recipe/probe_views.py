"""The views that a probe is fitted on. Each follows from its file's content, so runs with other targets share it."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version

import numpy as np

from fastdg.augment.stages import Stage, joined
from fastdg.augment.views import Views
from fastdg.data.frame import Frame
from fastdg.data.index import Index
from fastdg.data.loading.loader import Loaded, Source
from fastdg.data.loading.requests import Request
from fastdg.data.loading.sampling import random_boxes
from fastdg.runtime.randomness import Purpose, generator


class ViewLoader:
    """Gives each image's view of that `number`, made as a step's are, but with the policy applied twice.

    A probe sees few views of an image, so each has to go further than a step's.
    """

    def __init__(self, loader: Source, index: Index, views: Views, number: int) -> None:
        self.loader, self.device, self._index, self._views, self._number = loader, loader.device, index, views, number
        config = views.config
        self.drawn_by = [number, config.training_seed, config.augment, config.hooks, version("kornia")]

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        for request, images, failed in self.loader.load(map(self._cropped, requests)):
            stages = zip(*map(self._stages, self._contents(request)), strict=True)
            yield Loaded(request, self._views.apply(images, list(map(joined, stages))), failed)

    def _stages(self, content: int) -> list[Stage]:
        (weak, wider), (_, again) = (self._views.draw(2 * self._number + turn, 1, content) for turn in (0, 1))
        return [*weak, *wider, *again]

    def _cropped(self, request: Request) -> Request:
        config = self._views.config
        if not config.augment.crop:
            return request
        frame, boxes = Frame.of(config.data.image_size, config.data.fit), []
        for size, content in zip(self._index.size[request.rows], self._contents(request), strict=True):
            rng = generator(config.training_seed, self._number, Purpose.CROPS, content)
            boxes.append(random_boxes(size[None], config.augment.crop_area, rng, frame))
        return Request(request.rows, np.concatenate(boxes))

    def _contents(self, request: Request) -> list[int]:
        return [content % 2**64 for content in self._index.headers["content"][request.rows].tolist()]
