"""The views that a probe or a student learns from. Each follows from its file's content, so other runs share it."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version
from itertools import starmap, tee

import numpy as np

from fastdg.augment.stages import Stage, joined
from fastdg.augment.views import Views
from fastdg.data.frame import Frame
from fastdg.data.index import Index, Ints
from fastdg.data.loading.loader import Loaded, Source
from fastdg.data.loading.requests import Request
from fastdg.data.loading.sampling import random_boxes
from fastdg.runtime.randomness import Purpose, generator
from fastdg.runtime.transfer import upload

WHOLE = -1  # as a view's number
WHOLE_SHARE = 0.5  # of an image's weight. The rest is its views'


class ViewLoader:
    """Gives each image's view of that `number`, made as a step's are, but with the policy applied twice.

    A probe sees few views of an image, so each has to go further than a step's.
    """

    def __init__(self, loader: Source, index: Index, views: Views, number: int) -> None:
        self.loader, self.device, self._index, self._views, self._number = loader, loader.device, index, views, number
        config = views.config
        self.drawn_by = [number, config.training_seed, config.augment, config.hooks, version("kornia")]

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        return self.load_numbered((request, np.full(len(request.rows), self._number)) for request in requests)

    def load_numbered(self, requests: Iterable[tuple[Request, Ints]]) -> Iterator[Loaded]:
        """With a number for each image. One that is `WHOLE` stays as it was requested."""
        ahead, behind = tee(requests)
        for (request, images, failed), (_, numbers) in zip(
            self.loader.load(starmap(self._cropped, ahead)), behind, strict=True
        ):
            if viewed := np.flatnonzero(numbers != WHOLE).tolist():
                stages = zip(*(self._stages(request.rows[at], int(numbers[at])) for at in viewed), strict=True)
                at = upload(np.array(viewed), images.device)
                images = images.index_copy(0, at, self._views.apply(images[at], list(map(joined, stages))))
            yield Loaded(request, images, failed)

    def _stages(self, row: int, number: int) -> list[Stage]:
        (weak, wider), (_, again) = (self._views.draw(2 * number + turn, 1, self._content(row)) for turn in (0, 1))
        return [*weak, *wider, *again]

    def _cropped(self, request: Request, numbers: Ints) -> Request:
        config, boxes = self._views.config, request.boxes.copy()
        frame = Frame.of(config.data.image_size, config.data.fit)
        for at in np.flatnonzero(numbers != WHOLE) if config.augment.crop else ():
            rng = generator(
                config.training_seed, int(numbers[at]), Purpose.CROPS, self._content(row := request.rows[at])
            )
            boxes[at] = random_boxes(self._index.size[row][None], config.augment.crop_area, rng, frame)[0]
        return Request(request.rows, boxes)

    def _content(self, row: int) -> int:
        return int(self._index.headers["content"][row]) % 2**64
