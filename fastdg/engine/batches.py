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
from fastdg.ranks import ALONE, Ranks, Share
from fastdg.timing import timed
from fastdg.transfer import upload


@dataclass(frozen=True)
class Batch:
    """This rank's share of a step's images."""

    step: int  # counted from 1
    images: Tensor  # uint8 [B, 3, S, S], cropped and resized
    labels: Tensor  # [B]
    domains: Tensor  # [B], numbered among the sources
    share: Share


def training_batches(
    config: Config, index: Index, split: Split, loader: Loader, steps: range, ranks: Ranks = ALONE
) -> Iterator[Batch]:
    """Every rank plans the whole batch, which is cheap, and decodes its own rows."""
    per_domain = config.data.batch_per_domain
    area = config.augment.crop_area if config.augment.crop else None
    requests = (training_request(index, split, per_domain, area, config.seed, step) for step in steps)
    domains = np.arange(len(split.train), dtype=np.int64).repeat(per_domain)
    share = ranks.share(len(domains))
    loaded = loader.load(request[share.rows] for request in requests)
    for step in steps:
        with timed("waiting for data"):
            request, images = next(loaded)
        truth = split.label[request.rows], domains[share.rows]
        yield Batch(step, images, upload(truth[0], images.device), upload(truth[1], images.device), share)
    next(loaded, None)  # a loader that has run to its end can be used again


class Views:
    """The weak view of a batch, and the policy's view on top of it. With no policy the two are the same."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self.config = config
        self.run = partial(run_dense, kernel=runtime.compile(every_function)) if runtime.compiled else run_grouped

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        config, count, rows = self.config, batch.share.total, batch.share.rows
        rng = partial(generator, config.seed, batch.step)
        with timed("weak view"):
            stages = draw_weak(config.augment, count, rng(Purpose.WEAK))
            weak = reduce(self.run, (stage[rows] for stage in stages), batch.images)
        with timed("wider view"):
            stages = draw_policy(config.augment, config.data.image_size, count, rng(Purpose.WIDER))
            return weak, reduce(self.run, (stage[rows] for stage in stages), weak)
