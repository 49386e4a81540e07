"""Training batches: the files and crops of a step, and its images from the loader."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastdg.common.errors import TrainingError
from fastdg.common.tracking import tracked
from fastdg.config import Config
from fastdg.data.index import Index
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import Request
from fastdg.data.loading.resident import ResidentLoader
from fastdg.data.loading.sampling import Sampler
from fastdg.data.split import Split
from fastdg.runtime.ranks import ALONE, Ranks, Shard

TrainingLoader = Loader | ResidentLoader


@dataclass(frozen=True)
class Batch:
    """This rank's shard of a step's images."""

    step: int  # counted from 1
    images: Tensor  # uint8 [B, 3, H, W], cropped and resized
    labels: Tensor  # on the host, as `Split.labels_of` gives them
    domains: Tensor  # [B], on the host, numbered among the step's sources
    shard: Shard


def training_batches(
    config: Config, index: Index, split: Split, loader: TrainingLoader, steps: range, ranks: Ranks = ALONE
) -> Iterator[Batch]:
    """Every rank plans the whole batch, which is cheap, and decodes its own rows."""
    sampler = Sampler(config, index, split)
    sources = config.data.domains_in_step(len(split.train))
    domains = np.arange(sources, dtype=np.int64).repeat(config.data.batch_per_domain)
    shard = ranks.shard(len(domains))
    loaded = loader.load(sampler.request(step)[shard.rows] for step in steps)
    for step in steps:
        with tracked("waiting for data"):
            request, images, failed = next(loaded)
            rows = request.rows.copy()
            for own in failed:
                position = range(shard.total)[shard.rows][own]
                rows[own], images[own] = _first_readable(loader, sampler.substitutes(step, position))
        yield Batch(step, images, torch.from_numpy(split.labels_of(rows)), torch.from_numpy(domains[shard.rows]), shard)
    next(loaded, None)  # a loader that has run to its end can be used again


def _first_readable(loader: TrainingLoader, request: Request) -> tuple[int, Tensor]:
    for row, box in zip(request.rows.tolist(), request.boxes, strict=True):
        if (image := loader.load_one(row, box)) is not None:
            return row, image
    raise TrainingError(
        f"{len(request.rows)} files in a row cannot be read, the last being {loader.index.path(row)}. "
        "Is the disk still there? Once it is, the same command resumes."
    )
