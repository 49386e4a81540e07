"""How much of a run fits into its time."""

import math
from collections.abc import Collection
from typing import NamedTuple

from fastdg.config.presets import Settings

FEW_EVALUATIONS = 2  # of the tuned model, since each takes time from training
PROBE_SHARE = 0.3  # of the time, if the backbone is sure to be tuned afterwards
FEWEST_PROBED = 5  # images, for each class
FEWEST_STEPS = 10


class Work(NamedTuple):
    steps: int
    eval_every: int | None  # None is auto
    probed: int  # images. 0 means no probe
    views: int = 0  # of each of those
    auto_evaluations: int = FEW_EVALUATIONS  # how many there are if `eval_every` is auto

    @property
    def evaluations(self) -> int:
        tuned = math.ceil(self.steps / self.eval_every) if self.eval_every else min(self.steps, self.auto_evaluations)
        return tuned + bool(self.probed) + bool(self.views and self.steps)

    def with_probe_of(self, passes: int, auto_keys: Collection[str], classes: int) -> "Work":
        """A first view helps more than a further image does, and a further image more than a second view."""
        views, probed = self.views, self.probed
        if "probe.views" in auto_keys and probed:
            views = min(views, max(1, passes // probed - 1))
        if "probe.images" in auto_keys:
            probed = min(probed, max(passes // (1 + views), FEWEST_PROBED * classes))
        return self._replace(views=views, probed=probed)

    def keys(self, images: int) -> Settings:
        """`images` is the number of training images."""
        keys: Settings = {"probe.images": None if self.probed in (0, images) else self.probed}
        keys["train.eval_every"] = max(1, math.ceil(self.steps / self.auto_evaluations))
        return keys | {"probe.views": self.views}


class Costs(NamedTuple):
    """In seconds."""

    once: float  # building the model, validation's frozen features, and calibrating
    probed_image: float  # or view
    step: float
    evaluation: float
    fitted_image: float = 0  # what one more image or view adds to the probe's fits
    compiling: float = 0  # spent in finding these. It is not taken from the run's time

    def of(self, work: Work) -> float:
        probing = work.probed * (1 + work.views) * (self.probed_image + self.fitted_image)
        return self.once + probing + work.steps * self.step + work.evaluations * self.evaluation

    def times(self, factor: float) -> "Costs":
        return Costs(*(factor * cost for cost in self))


def fit_into(seconds: float, wanted: Work, costs: Costs, auto_keys: Collection[str], classes: int) -> Work:
    """Shortens only what is auto. The result is too long if the least that makes sense is."""
    work = wanted
    if costs.of(work) <= seconds:
        return work
    if work.probed:
        for_probe = PROBE_SHARE * seconds if work.steps else seconds - costs.once - costs.evaluation
        work = work.with_probe_of(int(for_probe / (costs.probed_image + costs.fitted_image)), auto_keys, classes)
    if "train.steps" not in auto_keys or not work.steps:
        return work
    if steps := steps_within(seconds, work, costs):
        return work._replace(steps=steps)
    if work.probed:
        return fit_into(seconds, wanted._replace(steps=0), costs, auto_keys, classes)
    return work._replace(steps=FEWEST_STEPS)


def steps_within(seconds: float, work: Work, costs: Costs) -> int:
    """As many of its steps as fit beside the rest of the work. It is 0 if they are too few to be of use."""
    useful = range(work.steps, min(FEWEST_STEPS, work.steps) - 1, -1)
    return next((steps for steps in useful if costs.of(work._replace(steps=steps)) <= seconds), 0)
