"""Fits a run's head to the frozen features of its training images, before the first step."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastdg.data.index import Index, Ints
from fastdg.data.split import Split
from fastdg.methods.probe import fit_probe
from fastdg.training.trainer import Trainer

log = logging.getLogger(__name__)

# For rows of the index: whether each could be read, and its pooled features.
PooledFeatures = Callable[[Ints], tuple[Tensor, Tensor]]


def probe(trainer: Trainer, index: Index, split: Split, pooled_features: PooledFeatures) -> None:
    """Each source domain counts the same, as it does in a step. The images are whole, with no augmentation."""
    config, head = trainer.config.probe, trainer.learners["label"].for_inference(averaged=False).head
    rows = probed_rows(index, split, config.images)
    log.info("fitting a linear probe on %s images", f"{len(rows):,}")
    is_read, pooled = pooled_features(rows)
    read = np.flatnonzero(is_read.cpu().numpy())
    rows, pooled = rows[read], pooled[torch.from_numpy(read)]
    _, domain, sizes = np.unique(index.domain[rows], return_inverse=True, return_counts=True)
    weights = torch.from_numpy(1 / (len(sizes) * sizes[domain])).to(pooled)
    labels = torch.from_numpy(split.label[rows]).to(pooled.device)
    trainer.start_from(*fit_probe(head.prepare(pooled), labels, weights, len(split.classes), config.l2))


def probed_rows(index: Index, split: Split, most: int | None) -> Ints:
    """Under a limit, the classes of all the domains take turns. Their contents decide, so a sweep's runs agree."""
    rows = np.concatenate(list(split.train.values()))
    if most is None or most >= len(rows):
        return rows
    contents = index.headers["content"][rows]
    strata = index.domain[rows] * np.int64(len(split.classes)) + split.label[rows]
    order = np.lexsort((contents, strata))
    turn = np.arange(len(rows)) - np.searchsorted(strata[order], strata[order])
    return np.sort(rows[order[np.lexsort((contents[order], turn))[:most]]])
