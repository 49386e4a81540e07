"""The files and the crops of each training step. They are a function of the seed and the step."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fastdg.config import Config
from fastdg.data.frame import Frame
from fastdg.data.index import Index, Ints
from fastdg.data.loading.requests import Request, whole_boxes
from fastdg.data.split import Split
from fastdg.runtime.randomness import Purpose, generator

WIDEST = 4 / 3  # aspect ratios run from its inverse up to it
CROP_TRIES = 10
SUBSTITUTES = 20
SQUARE = Frame(1, 1)


class Pool:
    """One source's training images, drawn with replacement. With `classes`, each class is drawn equally often."""

    def __init__(self, rows: Ints, classes: Ints | None) -> None:
        self.is_balanced = classes is not None
        self.rows = rows
        if classes is not None:
            self.rows = rows[classes.argsort(kind="stable")]
            self.sizes = np.unique(classes, return_counts=True)[1]
            self.starts = self.sizes.cumsum() - self.sizes

    def draw(self, count: int, rng: np.random.Generator) -> Ints:
        if not self.is_balanced:
            return rng.choice(self.rows, count)
        classes = rng.integers(len(self.sizes), size=count)
        drawn: Ints = self.rows[self.starts[classes] + rng.integers(self.sizes[classes])]
        return drawn


class Epochs:
    """Every image once, in a new order each time. A step may take the end of one epoch and the start of the next."""

    def __init__(self, rows: Ints, seed: int, stream: int) -> None:
        self.rows = rows
        # The latest order is kept, since a shuffle takes far longer than a step's slice.
        self._order = lru_cache(1)(lambda epoch: generator(seed, epoch, Purpose.FILES, stream).permutation(rows))

    def take(self, start: int, count: int) -> Ints:
        epochs, places = np.divmod(np.arange(start, start + count), len(self.rows))
        return np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()])


class Sampler:
    def __init__(self, config: Config, index: Index, split: Split) -> None:
        data, self.index, self.seed = config.data, index, config.training_seed
        self.per_domain, self.frame = data.batch_per_domain, Frame.of(data.image_size, data.fit)
        self.least_area = config.augment.crop_area if config.augment.crop else None
        is_balanced = data.balance == "classes"
        sources = list(split.train.values())
        if data.sampling == "images":
            sources = [np.concatenate(sources)]
        self.pools = [Pool(rows, index.rarest_class(rows) if is_balanced else None) for rows in sources]
        self.epochs: list[Epochs] = []
        if data.sampling == "images" and not is_balanced:
            self.epochs = [Epochs(sources[0], self.seed, stream=1)]
        elif not (data.replacement or is_balanced):
            self.epochs = [Epochs(rows, self.seed, stream=3 + number) for number, rows in enumerate(sources)]
        self.domains_per_step = data.domains_per_step

    def request(self, step: int) -> Request:
        """`data.batch_per_domain` images of each of the step's sources in turn."""
        if self.epochs:
            rows = np.concatenate([each.take((step - 1) * self.per_domain, self.per_domain) for each in self.epochs])
        else:
            files = generator(self.seed, step, Purpose.FILES)
            rows = np.concatenate([pool.draw(self.per_domain, files) for pool in self._pools_of(step)])
        return self._cropped(rows, generator(self.seed, step, Purpose.CROPS))

    def substitutes(self, step: int, position: int) -> Request:
        """What to try in turn when the file at `position` of the whole batch is bad. No other position changes."""
        rng = generator(self.seed, step, Purpose.SUBSTITUTES, position)
        return self._cropped(self._pools_of(step)[position // self.per_domain].draw(SUBSTITUTES, rng), rng)

    def _pools_of(self, step: int) -> list[Pool]:
        if self.domains_per_step is None:
            return self.pools
        rng = generator(self.seed, step, Purpose.FILES, position=2)
        return [self.pools[number] for number in rng.choice(len(self.pools), self.domains_per_step, replace=False)]

    def _cropped(self, rows: Ints, rng: np.random.Generator) -> Request:
        sizes = self.index.size[rows]
        if self.least_area is None:
            return Request(rows, whole_boxes(sizes))
        return Request(rows, random_boxes(sizes, self.least_area, rng, self.frame))


def chances(index: Index, rows: Ints, is_balanced: bool, by_domain: bool = True) -> NDArray[np.float64]:
    """How likely a step is to draw each image: first its domain, then its class if those are balanced, then itself."""
    domain, chance = index.domain[rows] if by_domain else np.zeros(len(rows), int), np.zeros(len(rows))
    for number in (domains := np.unique(domain)):
        own = rows[domain == number]
        classes = index.rarest_class(own) if is_balanced else np.zeros(len(own), int)
        _, which, sizes = np.unique(classes, return_inverse=True, return_counts=True)
        chance[domain == number] = 1 / (len(domains) * len(sizes) * sizes[which])
    return chance


def random_boxes(sizes: Ints, least_area: float, rng: np.random.Generator, frame: Frame = SQUARE) -> Ints:
    """torchvision's random resized crop: the first of ten draws that fits, or else the centre at the nearest aspect.

    The area is a share of what evaluation sees. The aspect varies around the frame's, or around the image's own if it
    will be padded. It does not vary for a frame that crops, which would only cut the box down again.
    """
    count = len(sizes)
    usual = sizes[:, :1] / sizes[:, 1:] if frame.fit == "pad" else np.full((count, 1), frame.width / frame.height)
    widest = 1 if frame.fit == "crop" else WIDEST
    seen = frame.shown(whole_boxes(sizes))[:, 2:]
    area = seen.prod(axis=1, keepdims=True) * rng.uniform(least_area, 1, (count, CROP_TRIES))
    aspect = usual * widest ** rng.uniform(-1, 1, (count, CROP_TRIES))
    tries = np.stack([np.sqrt(area * aspect), np.sqrt(area / aspect)], axis=2).round().astype(np.int64)
    fits = np.asarray(((tries > 0) & (tries <= sizes[:, None])).all(axis=2))
    found = fits.any(axis=1, keepdims=True)

    longest = sizes[:, ::-1] * widest * np.concatenate([usual, 1 / usual], axis=1)
    central = np.minimum(sizes, longest.round().clip(min=1).astype(np.int64))
    shape = np.where(found, tries[np.arange(count), fits.argmax(axis=1)], central)
    room = sizes - shape
    corner = np.where(found, (rng.random((count, 2)) * (room + 1)).astype(np.int64), room // 2)
    return np.concatenate([corner, shape], axis=1)
