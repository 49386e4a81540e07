"""Plans a run again as it goes. It only ever shortens the plan, so a warm cache saves time and changes no result."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from fastdg.config.presets import Settings
from fastdg.config.sizing import FROM_STEPS
from fastdg.data.loading.batches import Batch
from fastdg.recipe.auto.budget import Costs, Work, steps_within
from fastdg.runtime.ranks import ALONE, Ranks

log = logging.getLogger(__name__)

GOOD_PROBE = 0.9  # on source validation. From here on tuning gains little, and validation cannot show its harm
ROUND_SHARE = 1 / 3  # of the time that is left, so that a device may slow down in the middle of a round


@dataclass
class Pace:
    """With its defaults it changes nothing. Every rank follows the first one's clock, so all decide alike."""

    ranks: Ranks = ALONE
    end: float = math.inf
    costs: Costs = field(default_factory=lambda: Costs(0, 0, 0, 0))
    work: Work = field(default_factory=lambda: Work(0, None, 0))
    auto_keys: Collection[str] = ()
    decides_at: int | None = None  # after this many images, the probe's validation says whether to tune
    slowdown: float = 1.0  # of the latest work, against its cost when the run was planned

    @property
    def may_replan(self) -> bool:
        return self.end < math.inf or self.decides_at is not None

    @property
    def expected_seconds(self) -> float:
        return self.costs.of(self.work if self.decides_at is None else self.work._replace(steps=0))

    def _now(self) -> float:
        return self.ranks.from_first(time.monotonic)

    def leave_out(self, seconds: float) -> None:
        """Of opening the run. What that takes beyond its usual cost is a download or a compilation."""
        self.end += self.ranks.from_first(lambda: max(0, seconds - self.costs.once))

    def rounds(self, start: int, stop: int, fewest: int, batch: int) -> Iterator[slice]:
        """Which of the probe's images to take next, for as long as there is time to fit it and to end the run.

        All but the last round are of whole batches, so a run that is repeated in one round computes the very same.
        """
        costs, each = self.costs, 1 + self.work.views
        if self.end == math.inf or "probe.images" not in self.auto_keys:
            yield slice(start, stop)
            return
        fixed = Work(0 if "train.steps" in self.auto_keys else self.work.steps, self.work.eval_every, 0)
        afterwards = costs.of(fixed) if self.work.steps and self.decides_at is None else 0
        while start < stop and not start % batch:
            began = self._now()
            seconds = (self.end - began) / self.slowdown - afterwards - start * each * costs.fitted_image
            fitting = max(fewest - start, int(seconds / (each * (costs.probed_image + costs.fitted_image))))
            count = min(stop - start, fitting, batch * math.ceil(ROUND_SHARE * fitting / batch))
            if count <= 0:
                return
            yield slice(start, start := start + count)
            if count >= batch:
                self.slowdown = max(1, (self._now() - began) / (count * each * costs.probed_image))

    def steps_after(self, score: float | None) -> int:
        """`score` is the probe's on source validation, if that decides."""
        if score is not None and score >= GOOD_PROBE:
            return 0
        if "train.steps" not in self.auto_keys:
            return self.work.steps
        costs = self.costs.times(self.slowdown)._replace(probed_image=0, fitted_image=0)
        return steps_within(self.end - self._now(), self.work, costs)

    def keys_after_probe(self, probed: int, images: int, steps: int) -> Settings:
        """The teacher and SFA are built by now, and keep what followed from the first plan."""
        self.work = self.work._replace(probed=probed, steps=steps)
        keys = self.work.keys(images) | {"train.steps": steps, "optim.warmup": FROM_STEPS["optim.warmup"](steps)}
        return {key: value for key, value in keys.items() if key in self.auto_keys}

    def in_time(self, batches: Iterator[Batch], stop_at: Callable[[int], None]) -> Iterator[Batch]:
        """Ends where one more step would leave no time to evaluate and to calibrate."""
        if self.end == math.inf or "train.steps" not in self.auto_keys:
            yield from batches
            return
        costs, began = self.costs, self._now()
        latest = deque([costs.step], maxlen=2)  # one of the two may hold an evaluation
        for batch in batches:
            step = max(costs.step, min(latest))
            if batch.step > 1 and began + step + 2 * costs.evaluation * step / costs.step > self.end:
                log.info("the time is up, so training ends after step %d", batch.step - 1)
                stop_at(batch.step - 1)
                return
            yield batch
            latest.append((now := self._now()) - began)
            began = now
