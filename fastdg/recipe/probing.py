"""Fits a run's head to the frozen features of its training images, before the first step."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg.data.index import Index, Ints
from fastdg.data.split import Split
from fastdg.data.stratified import strata_of
from fastdg.engine.trainer import Trainer
from fastdg.methods.probe import fit_probe

log = logging.getLogger(__name__)

# For rows of the index: those that can be read, and their pooled features.
PooledFeatures = Callable[[Ints], tuple[Ints, Tensor]]


def probe(trainer: Trainer, index: Index, split: Split, pooled_features: PooledFeatures) -> None:
    """Each image counts as much as it does in the steps. The images are whole, with no augmentation."""
    config, head = trainer.config.probe, trainer.learners["label"].for_inference(averaged=False).head
    rows = probed_rows(index, split, config.images)
    log.info("fitting a linear probe on %s images", f"{len(rows):,}")
    rows, pooled = pooled_features(rows)
    data = trainer.config.data
    weights = torch.from_numpy(chances(index, rows, data.balance == "classes", data.sampling == "domains")).to(pooled)
    labels = torch.from_numpy(split.labels_of(rows)).to(pooled.device)
    start = head.linear() if trainer.config.model.init else None
    trainer.start_from(*fit_probe(head.prepare(pooled), labels, weights, len(split.classes), config.l2, start))


def chances(index: Index, rows: Ints, is_balanced: bool, by_domain: bool = True) -> NDArray[np.float64]:
    """How likely a step is to draw each image: first its domain, then its class if those are balanced, then itself."""
    domain, chance = index.domain[rows] if by_domain else np.zeros(len(rows), int), np.zeros(len(rows))
    for number in (domains := np.unique(domain)):
        own = rows[domain == number]
        classes = index.rarest_class(own) if is_balanced else np.zeros(len(own), int)
        _, which, sizes = np.unique(classes, return_inverse=True, return_counts=True)
        chance[domain == number] = 1 / (len(domains) * len(sizes) * sizes[which])
    return chance


def probed_rows(index: Index, split: Split, most: int | None) -> Ints:
    rows = np.concatenate(list(split.train.values()))
    if most is None or most >= len(rows):
        return rows
    return np.sort(in_turns(index, rows)[:most])


def in_turns(index: Index, rows: Ints) -> Ints:
    """The classes of all the domains take turns. Their contents decide the order, so a sweep's runs agree."""
    contents, strata = index.headers["content"][rows], strata_of(index, rows)
    order = np.lexsort((contents, strata))
    turn = np.arange(len(rows)) - np.searchsorted(strata[order], strata[order])
    return rows.take(order[np.lexsort((contents[order], turn))])
