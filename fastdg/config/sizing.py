"""Keys that may be `auto`: a run's length follows from its data, and the others from its length."""

import math
from collections.abc import Callable
from copy import deepcopy

from fastdg.config.schema import Config

AUTO = "auto"
PASSES = 40  # over the training images. DomainBed makes 30 to 80 on its four smaller benchmarks
FEWEST_STEPS, MOST_STEPS = 300, 15_000  # the latter is DomainNet's

FROM_STEPS: dict[str, Callable[[int], float]] = {
    "train.eval_every": lambda steps: math.ceil(steps / 20),
    "teacher.decay": lambda steps: round(max(0.0, 1 - 10 / steps), 9),  # it remembers about a tenth of the run
    "sfa.warmup": lambda steps: steps // 10,
}
AUTO_KEYS = ("train.steps", *FROM_STEPS)


def with_steps(config: Config, steps: int) -> Config:
    sized = deepcopy(config)
    sized.train.steps = steps
    sized.unsized = ()
    for key in FROM_STEPS.keys() & config.unsized:
        section, name = key.split(".")
        setattr(getattr(sized, section), name, FROM_STEPS[key](max(steps, 1)))
    return sized


def sized_for(config: Config, images: list[int]) -> Config:
    """`images` holds the number of training images in each source domain."""
    steps = PASSES * sum(images) / (len(images) * config.data.batch_per_domain)
    return with_steps(config, min(max(100 * math.ceil(steps / 100), FEWEST_STEPS), MOST_STEPS))
