"""The augmentation that keeps the sources' classes."""

import logging

import numpy as np
import torch

from fastdg.augment.class_changes import Sample, class_changes
from fastdg.augment.descriptions import SIDE
from fastdg.augment.policies import JITTER, pool_of
from fastdg.augment.spaces import Range
from fastdg.common.errors import listed
from fastdg.config import Config
from fastdg.config.presets import Settings
from fastdg.config.sizing import AUGMENTATION
from fastdg.data.index import Index
from fastdg.data.index.workers import for_each_file
from fastdg.data.split import Split, all_rows
from fastdg.data.stratified import in_turns
from fastdg.recipe.auto.for_device import augments

log = logging.getLogger(__name__)

PER_CLASS, MOST_IMAGES = 60, 3000
FEWEST_IMAGES = 16


def augmentation_keys(config: Config, index: Index, split: Split) -> Settings:
    """For those of its keys that are `auto`. Each keeps its usual value unless that changes a class."""
    usual, is_auto = config.augment, {key.partition(".")[2]: key in config.unsized for key in AUGMENTATION}
    pool = pool_of(usual, SIDE) if is_auto["exclude"] and usual.policy != "none" else {}
    weak = {
        "flip": {"Flip": Range()},
        "jitter": dict.fromkeys(JITTER, Range(0, usual.jitter, signed=True)),
        "gray": {"Gray": Range()},
    }
    weak = {name: ops for name, ops in weak.items() if is_auto[name]}
    in_weak, in_pool = {}, {}
    if (weak or pool) and augments(config) and (sample := _sample(index, split)):
        of_weak = {op: span for ops in weak.values() for op, span in ops.items()}
        in_weak, in_pool = class_changes(sample, [of_weak, pool])
    if found := in_weak | in_pool:
        classes = sorted({name for each in found.values() for name in each})
        log.info("%s would confuse the classes %s, so training does without", ", ".join(found), listed(classes))
    keys: Settings = {f"augment.{name}": 0.0 if weak[name].keys() & in_weak else getattr(usual, name) for name in weak}
    return keys | {"augment.exclude": sorted(in_pool) or None}


def _sample(index: Index, split: Split) -> Sample | None:
    """Training images, of which each class has as many, from all its domains."""
    rows = in_turns(index, all_rows(split.train))
    classes = index.rarest_class(rows)
    most = min(PER_CLASS, max(FEWEST_IMAGES, MOST_IMAGES // len(kinds := np.unique(classes))))
    rows = np.concatenate([rows[classes == kind][:most] for kind in kinds[:MOST_IMAGES]])[:MOST_IMAGES]
    shape = np.uint8, (SIDE, SIDE, 3)
    pictures, unreadable = for_each_file("sampling the classes", rows, 50, shape, lambda row: index.picture(row, SIDE))
    is_read = ~np.isin(rows, list(unreadable))  # the loader will name the others
    if len(rows := rows[is_read]) < FEWEST_IMAGES:
        return None
    labels, classes = split.labels_of(rows), np.flatnonzero(split.class_sizes(rows))
    members = labels[:, classes] > 0 if index.multilabel else labels[:, None] == classes
    names = [split.classes[number] for number in classes]
    images = torch.from_numpy(pictures[is_read]).permute(0, 3, 1, 2).contiguous()
    return Sample(images, torch.from_numpy(members), torch.from_numpy(index.domain[rows]), names)
