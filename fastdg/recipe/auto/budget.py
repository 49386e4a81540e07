"""How much of a run fits into its time."""

import math
from collections.abc import Collection
from typing import NamedTuple

FEW_EVALUATIONS = 2  # of the tuned model, since each takes time from training
PROBE_SHARE = 0.3  # of the time, if the backbone is tuned afterwards
FEWEST_PROBED = 5  # images, for each class
FEWEST_STEPS = 10


class Work(NamedTuple):
    steps: int
    eval_every: int | None  # None is auto
    probed: int  # images. 0 means no probe
    auto_evaluations: int = FEW_EVALUATIONS  # how many there are if `eval_every` is auto

    @property
    def evaluations(self) -> int:
        tuned = math.ceil(self.steps / self.eval_every) if self.eval_every else min(self.steps, self.auto_evaluations)
        return tuned + bool(self.probed)


class Costs(NamedTuple):
    """In seconds."""

    once: float  # building the model, validation's frozen features, and calibrating
    probed_image: float
    step: float
    evaluation: float
    compiling: float = 0  # spent in finding these. It is not taken from the run's time

    def of(self, work: Work) -> float:
        return self.once + work.probed * self.probed_image + work.steps * self.step + work.evaluations * self.evaluation


def fit_into(seconds: float, wanted: Work, costs: Costs, auto_keys: Collection[str], classes: int) -> Work:
    """Shortens only what is auto. The result is too long if the least that makes sense is."""
    work = wanted
    if costs.of(work) <= seconds:
        return work
    if "probe.images" in auto_keys and work.probed:
        for_probe = PROBE_SHARE * seconds if work.steps else seconds - costs.once - costs.evaluation
        affordable = max(int(for_probe / costs.probed_image), FEWEST_PROBED * classes)
        work = work._replace(probed=min(work.probed, affordable))
    if "train.steps" not in auto_keys or not work.steps:
        return work
    fitting = (
        steps for steps in range(work.steps, FEWEST_STEPS - 1, -1) if costs.of(work._replace(steps=steps)) <= seconds
    )
    if steps := next(fitting, 0):
        return work._replace(steps=steps)
    if work.probed:
        return fit_into(seconds, wanted._replace(steps=0), costs, auto_keys, classes)
    return work._replace(steps=FEWEST_STEPS)
