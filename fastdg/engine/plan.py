"""All that the host decides for a step. It is a function of the seed and the step's number, and travels in one copy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdg.augment.stages import Stage
from fastdg.augment.views import Stages, Views
from fastdg.config import Config
from fastdg.data.loading.batches import Batch
from fastdg.engine.learner import Learner
from fastdg.engine.optimizers import rate_factor
from fastdg.methods.ema import COPIED_UNTIL
from fastdg.methods.sfa import NoisePlan
from fastdg.runtime.randomness import Purpose, generator
from fastdg.runtime.ranks import Shard


class Phase(NamedTuple):
    """What changes the work that a step asks of the device. Each phase has its own graph."""

    head_only: bool
    noisy: bool
    updates_covariance: bool


class Plan(NamedTuple):
    """Its tensors have new values at every step. The rest is the same throughout a phase, but for the first two."""

    step: int  # this and `rng` are for an objective that is not captured
    rng: np.random.Generator
    shard: Shard
    per_domain: int
    micro_batches: int
    head_only: bool
    labels: Tensor  # this rank's
    domains: Tensor
    weak: Stages
    wider: Stages
    teacher_is_copy: Tensor  # bool
    rates: Tensor  # one for each group of the classifier's optimiser
    noise: NoisePlan | None  # None until SFA's warm-up is over

    @property
    def phase(self) -> Phase:
        return Phase(self.head_only, self.noise is not None, bool(self.noise and self.noise.update_from))


class Planner:
    def __init__(self, config: Config, classifier: Learner, views: Views, micro_batches: int) -> None:
        self.config, self.views, self.sfa, self.micro_batches = config, views, classifier.sfa, micro_batches
        self.full_rates = [group["initial_lr"] for group in classifier.optimizer.param_groups]

    def plan(self, batch: Batch) -> tuple[Plan, list[Stage]]:
        """The plan of the next step, on the host, and the policy's stages for the whole batch."""
        config, step, shard = self.config, batch.step, batch.shard
        weak, wider = self.views.draw(step, shard.total)
        factor = rate_factor(config.optim, step, config.train.steps)
        noise = None
        if self.sfa and step > config.sfa.warmup:
            noise = self.sfa.plan(shard, generator(config.training_seed, step, Purpose.XI))
        plan = Plan(
            step=step,
            rng=generator(config.training_seed, step, Purpose.OBJECTIVE),
            shard=shard,
            per_domain=config.data.batch_per_domain,
            micro_batches=self.micro_batches,
            head_only=step <= config.train.head_warmup,
            labels=batch.labels,
            domains=batch.domains,
            weak=self.views.for_shard(weak, shard),
            wider=self.views.for_shard(wider, shard),
            teacher_is_copy=torch.tensor(step <= COPIED_UNTIL),
            rates=torch.tensor([factor * rate for rate in self.full_rates]),
            noise=noise,
        )
        return plan, wider

    def phases(self, steps: range) -> dict[Phase, int]:
        """Those that these steps can meet, each with the first step that is past the same warm-ups."""
        head_warmup, sfa = self.config.train.head_warmup, self.config.sfa
        phases: dict[Phase, int] = {}
        for step in sorted({steps.start, head_warmup + 1, sfa.warmup + 1}):
            if step not in steps:
                continue
            noisy = sfa.enabled and step > sfa.warmup
            updates = [False]
            if noisy and sfa.adaptive:
                updates = [True] if sfa.update_every == 1 else [False, True]
            for update in updates:
                phases.setdefault(Phase(step <= head_warmup, noisy, update), step)
        return phases
