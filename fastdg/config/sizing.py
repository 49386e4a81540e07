"""Keys that may be `auto`: a run's length follows from its data, and the others from its length."""

import math
from collections.abc import Callable
from copy import deepcopy

from fastdg.config.presets import Settings
from fastdg.config.schema import Config

AUTO = "auto"
PASSES = 40  # over the training images. DomainBed makes 30 to 80 on its four smaller benchmarks
FEWEST_STEPS, MOST_STEPS = 300, 15_000  # the latter is DomainNet's
EVALUATIONS = 20

FROM_STEPS: dict[str, Callable[[int], float]] = {
    "train.eval_every": lambda steps: math.ceil(steps / EVALUATIONS),
    "teacher.decay": lambda steps: round(max(0.0, 1 - 10 / steps), 9),  # it remembers about a tenth of the run
    "sfa.warmup": lambda steps: steps // 10,
    "optim.warmup": lambda steps: steps // 10,
}
# With one of these, or with a time budget, it is the run that settles every `auto`, on its own device.
LEFT_TO_THE_RUN = ["model.name", "model.tune", "model.head", "optim.lr", "probe.images", "probe.views"]
LEFT_TO_THE_RUN += ["data.split", "data.holdout", "data.batch_per_domain"]
LEFT_TO_THE_RUN += ["data.balance", "train.select_by", "train.full_weight_at", "data.added", "distill.answers"]
# The run settles these too, from its sources and its backbone. Its length does not depend on them.
AUGMENTATION = ["augment.flip", "augment.jitter", "augment.gray", "augment.exclude"]
FROM_SOURCES = ["data.copies", *AUGMENTATION, "optim.backbone_lr_scale"]
AUTO_KEYS = (*FROM_SOURCES, *LEFT_TO_THE_RUN, "train.steps", *FROM_STEPS)
RANGE_KEY, STOP_KEY = SET_WHERE_NULL = "data.pixel_range", "train.stop_at"  # a run may give these a value
INHERITED = ("data.image_size", "data.fit", "data.pixels")  # from model.init, in `auto` and `custom`
OF_THE_WEIGHTS = ("model.name", *INHERITED)  # a run may correct these


def is_left_to_the_run(config: Config) -> bool:
    has_budget = config.train.minutes is not None
    return any(has_budget or key in LEFT_TO_THE_RUN for key in config.unsized if key not in FROM_SOURCES)


def with_keys(config: Config, keys: Settings) -> Config:
    changed = deepcopy(config)
    changed.unsized = tuple(key for key in config.unsized if key not in keys)
    set_keys(changed, keys)
    return changed


def set_keys(config: Config, keys: Settings) -> None:
    for key, value in keys.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)


def where_auto(config: Config, keys: Settings) -> Config:
    return with_keys(config, {key: value for key, value in keys.items() if key in config.unsized})


def with_steps(config: Config, steps: int) -> Config:
    following = {key: rule(max(steps, 1)) for key, rule in FROM_STEPS.items() if key in config.unsized}
    return with_keys(config, {"train.steps": steps, **following})


def steps_for(config: Config, images: list[int]) -> int:
    """`images` holds the number of training images in each source domain."""
    steps = PASSES * sum(images) / (config.data.domains_in_step(len(images)) * config.data.batch_per_domain)
    return min(max(100 * math.ceil(steps / 100), FEWEST_STEPS), MOST_STEPS)


def sized_for(config: Config, images: list[int]) -> Config:
    return with_steps(config, steps_for(config, images))
