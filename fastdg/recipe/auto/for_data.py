"""The split, the batch and the way to select that suit the source domains."""

import math

import numpy as np
import torch

from fastdg.config import Config
from fastdg.config.presets import Settings
from fastdg.data.index import Index
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.split import Split, source_domains
from fastdg.data.wilds import TEST, WILDS
from fastdg.runtime.ranks import Ranks

HOLDOUT = 0.2
ENOUGH_ON_GPU, ENOUGH_ON_CPU, ENOUGH_PER_CLASS = 600, 300, 10  # held out. More take time, and select little better
SMALL_BATCH, LARGE_BATCH = 24, 96  # images in a step. The larger one is DomainBed's on PACS
MANY_IMAGES = 5000
UNBALANCED = 5  # the largest class has this many times the images of the smallest
ENOUGH_TO_JUDGE = 50  # validation images of one domain


def split_keys(index: Index, config: Config, ranks: Ranks) -> Settings:
    """The data's own validation part if it has one, and otherwise a stratified one."""
    in_sources = np.isin(index.domain, [index.domains.index(name) for name in source_domains(index, config.data)])
    has_parts = bool((index.part[in_sources] & (SplitPart.VALIDATION.value | SplitPart.TEST.value)).any())
    if index.layout in WILDS:  # its parts are no split of one domain, so they are of no use with another target
        has_parts = config.data.target in (None, TEST)
    split = ("official" if has_parts else "stratified") if "data.split" in config.unsized else config.data.split
    enough = ENOUGH_PER_CLASS * len(index.classes_of(np.flatnonzero(in_sources)))
    enough = max(
        enough, ENOUGH_ON_GPU if "data.holdout" in config.unsized and _on_gpu(config, ranks) else ENOUGH_ON_CPU
    )
    # Only the stratified split holds out an image of a small domain, however small the share.
    share = min(HOLDOUT, enough / max(1, in_sources.sum())) if split == "stratified" else HOLDOUT
    copies = None if index.layout in WILDS and split == "official" else "near"
    return {"data.split": split, "data.copies": copies, "data.holdout": float(f"{share:.2g}"), "data.added": None}


def balance_keys(config: Config, split: Split) -> Settings:
    sizes = split.class_sizes(np.concatenate(list(split.train.values())))
    balance, select_by = "none", "accuracy"
    if config.data.multilabel:
        select_by = "mean_average_precision"
    elif sizes.max() >= UNBALANCED * sizes.min():
        balance, select_by = "classes", "balanced_accuracy"
    return {"data.balance": balance, "train.select_by": select_by, "train.full_weight_at": ENOUGH_TO_JUDGE}


def batch_per_domain(config: Config, split: Split, ranks: Ranks) -> int:
    """Small batches give more steps in the same time, except on a GPU, which they would leave idle."""
    has_many = sum(map(len, split.train.values())) >= MANY_IMAGES
    images = max(LARGE_BATCH if _on_gpu(config, ranks) and has_many else SMALL_BATCH, 2 * ranks.count)
    return max(2, math.ceil(images / config.data.domains_in_step(len(split.train))))


def _on_gpu(config: Config, ranks: Ranks) -> bool:
    return ranks.from_first(lambda: config.train.device != "cpu" and torch.cuda.is_available())
