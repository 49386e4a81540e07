"""Training batches: the plan for a step, its images from the loader, and its views."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from torch import Tensor

from fastdg.augment.policies import draw_policy, draw_weak
from fastdg.augment.stages import every_function, run_dense, run_grouped
from fastdg.config import Config
from fastdg.data.index import Index
from fastdg.data.loader import Loader
from fastdg.data.plan import training_request
from fastdg.data.split import Split
from fastdg.engine.runtime import Runtime
from fastdg.randomness import Purpose, generator
from fastdg.timing import timed
from fastdg.transfer import upload


@dataclass(frozen=True)
class Batch:
    step: int  # counted from 1
    images: Tensor  # uint8 [B, 3, S, S], cropped and resized
    labels: Tensor  # [B]
    domains: Tensor  # [B], numbered among the sources


def training_batches(config: Config, index: Index, split: Split, loader: Loader, steps: range) -> Iterator[Batch]:
    per_domain = config.data.batch_per_domain
    area = config.augment.crop_area if config.augment.crop else None
    requests = (training_request(index, split, per_domain, area, config.seed, step) for step in steps)
    domains = np.arange(len(split.train), dtype=np.int64).repeat(per_domain)
    loaded = loader.load(requests)
    for step in steps:
        with timed("waiting for data"):
            request, images = next(loaded)
        yield Batch(step, images, upload(split.label[request.rows], images.device), upload(domains, images.device))
    next(loaded, None)  # a loader that has run to its end can be used again


class Views:
    """The weak view of a batch, and the policy's view on top of it. With no policy the two are the same."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self.config = config
        self.run = partial(run_dense, kernel=runtime.compile(every_function)) if runtime.compiled else run_grouped

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        config, count = self.config, len(batch.images)
        rng = partial(generator, config.seed, batch.step)
        with timed("weak view"):
            weak = reduce(self.run, draw_weak(config.augment, count, rng(Purpose.WEAK)), batch.images)
        with timed("wider view"):
            policy = draw_policy(config.augment, config.data.image_size, count, rng(Purpose.WIDER))
            return weak, reduce(self.run, policy, weak)
