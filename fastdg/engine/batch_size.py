"""How many images a process takes at once, and the sizes at which a method cannot work."""

import logging
import math
from collections.abc import Mapping

import psutil
import torch

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.engine.learner import Learner
from fastdg.methods.dcaug import Subject
from fastdg.methods.objective import needs_of
from fastdg.runtime.ranks import Shard

log = logging.getLogger(__name__)

LEAST_BYTES_PER_PIXEL = 3 * (1 + 1 + 4)  # in each colour: the image, its view, and that view as floats
MANY_DOMAINS, MANY_IMAGES = 16, 2048


def check_memory(config: Config, shard: Shard, device: torch.device) -> None:
    """Refuses a step that cannot possibly fit. On a CPU, the system would kill the run without a word."""
    data, domains = config.data, shard.total // config.data.batch_per_domain
    step = (
        f"data.batch_per_domain={data.batch_per_domain} makes a step of {shard.total:,} images from {domains} domains"
    )
    cure = "Lower it" + (", or pool the small domains with data.min_domain_size" if domains > MANY_DOMAINS else "")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total
    if (needed := _largest(shard) * data.pixels_per_image * LEAST_BYTES_PER_PIXEL) > memory:
        raise UserError(f"{step}. Its pixels alone need {needed / 1e9:,.0f} GB, of {memory / 1e9:,.0f} GB. {cure}.")
    if domains > MANY_DOMAINS and _largest(shard) > MANY_IMAGES:
        log.warning("%s. %s", step, cure)


def images_at_once(config: Config, shard: Shard) -> int:
    """The same on every rank."""
    if shard.total < shard.ranks.count:
        raise UserError(
            f"a step has {shard.total} images, too few for {shard.ranks.count} processes. "
            "Start fewer, or raise data.batch_per_domain."
        )
    return min(config.train.micro_batch or shard.total, _largest(shard))


def check_batch_size(config: Config, learners: Mapping[Subject, Learner], shard: Shard) -> None:
    in_parts = images_at_once(config, shard) < _largest(shard)
    if in_parts and learners["label"].passes.layers:
        raise UserError(
            f"train.micro_batch would change the result, since {config.objective.name} works on a layer's "
            "output for the whole batch at once. Use more processes, or lower data.batch_per_domain."
        )
    if not any(learner.model.live_norms() for learner in learners.values()):
        return
    in_groups = bool(learners["label"].passes.apart)
    by_source = in_groups or needs_of(learners["label"].objective).sources_apart
    if in_groups and config.data.batch_per_domain < shard.ranks.count:
        raise UserError(
            f"{config.objective.name} passes each domain through batch norm by itself, and "
            f"data.batch_per_domain={config.data.batch_per_domain} is too few for {shard.ranks.count} processes. "
            "Start fewer, raise that key, or set model.freeze_bn=true."
        )
    if (config.data.batch_per_domain if by_source else shard.total) == 1:
        raise UserError(
            "batch norm cannot train on one image. Raise data.batch_per_domain or set model.freeze_bn=true."
        )
    if in_parts:
        raise UserError(
            "train.micro_batch would change the result, since batch norm takes its statistics from the images "
            "that it sees at once. Set model.freeze_bn=true, or use more processes, which share the statistics."
        )
    if by_source:
        log.warning(
            "%s runs the network on some sources at a time, so batch norm trains with other statistics than it is "
            "evaluated with. With pretrained weights, set model.freeze_bn=true",
            config.objective.name,
        )


def _largest(shard: Shard) -> int:
    return math.ceil(shard.total / shard.ranks.count)
