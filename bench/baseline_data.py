"""The baselines' input, DomainBed's way: Pillow in a worker process on every core, a domain's batch at a time."""

import random
from collections.abc import Iterator
from itertools import islice

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from bench.machine import CORES
from bench.pillow_ops import PILLOW
from fastdg.augment.spaces import search_space
from fastdg.config import Config
from fastdg.data.index import Index
from fastdg.data.split import Split

PREFETCH = 2  # batches a worker, torch's default


class PillowViews(Dataset[tuple[Tensor, ...]]):
    """(weak, label), or (weak, wider, label). The image is decoded once, and the wider view is made from the weak."""

    def __init__(self, config: Config, index: Index, split: Split) -> None:
        self.index, self.labels, augment = index, split.label, config.augment
        self.space = list(search_space(augment.space, config.data.image_size).items())
        self.two_views = augment.policy != "none"
        self.weak = transforms.Compose(
            [
                transforms.RandomResizedCrop(config.data.image_size, scale=(augment.crop_area, 1)),
                transforms.RandomHorizontalFlip(augment.flip),
                transforms.ColorJitter(*[augment.jitter] * 4),
                transforms.RandomGrayscale(augment.gray),
            ]
        )
        self.normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        views = [self.weak(Image.open(self.index.path(row)).convert("RGB"))]
        if self.two_views:
            op, magnitudes = random.choice(self.space)
            views.append(PILLOW[op](views[0], magnitudes.at(random.random(), random.random() < 0.5)))
        tensors = (self.normalize(transforms.functional.to_tensor(view)) for view in views)
        return *tensors, torch.tensor(self.labels[row])


class BaselineLoader:
    """Each pass over it gives `steps` batches on the device, with the domain's number as their last tensor."""

    def __init__(self, config: Config, index: Index, split: Split, device: torch.device, steps: int) -> None:
        pools = [pool.tolist() for pool in split.train.values()]
        self.domains = torch.arange(len(pools), device=device).repeat_interleave(config.data.batch_per_domain)
        self.sources = len(pools)
        self.loader = DataLoader(
            PillowViews(config, index, split),
            batch_sampler=[random.choices(pool, k=config.data.batch_per_domain) for pool in pools * steps],
            num_workers=CORES,
            prefetch_factor=PREFETCH,
            pin_memory=device.type == "cuda",
            persistent_workers=True,
            multiprocessing_context="fork",
        )

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        batches, device = iter(self.loader), self.domains.device
        while parts := list(islice(batches, self.sources)):
            columns = zip(*parts, strict=True)
            yield *(torch.cat([part.to(device, non_blocking=True) for part in c]) for c in columns), self.domains
