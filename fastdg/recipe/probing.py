"""Fits a run's head to the frozen features of its training images, before the first step."""

import logging

import numpy as np
import torch
from numpy.typing import NDArray

from fastdg.data.index import Index, Ints
from fastdg.data.split import Split
from fastdg.data.stratified import in_turns
from fastdg.methods.probe import fit_probe
from fastdg.recipe.job import Job

log = logging.getLogger(__name__)


def probe(job: Job) -> None:
    """Each image counts as much as it does in the steps. The images are whole, with no augmentation."""
    config, index, split, trainer = job.inputs.config, job.inputs.index, job.inputs.split, job.trainer
    if not (config.probe.enabled and trainer.is_new):
        return
    head = trainer.learners["label"].for_inference(averaged=False).head
    rows = probed_rows(index, split, config.probe.images)
    log.info("fitting a linear probe on %s images", f"{len(rows):,}")
    rows, pooled = job.judge.pooled_features(rows)
    drawn = chances(index, rows, config.data.balance == "classes", config.data.sampling == "domains")
    labels, start = (
        torch.from_numpy(split.labels_of(rows)).to(pooled.device),
        head.linear() if config.model.init else None,
    )
    features, weights = head.prepare(pooled), torch.from_numpy(drawn).to(pooled)
    trainer.start_from(*fit_probe(features, labels, weights, len(split.classes), config.probe.l2, start))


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
