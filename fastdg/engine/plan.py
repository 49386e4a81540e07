"""All that the host decides for a step. It is a function of the seed and the step's number, and travels in one copy."""

from collections.abc import Hashable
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
from fastdg.methods.dcaug import Subject
from fastdg.methods.ema import COPIED_UNTIL
from fastdg.methods.objective import Samples, as_tensor, overrides
from fastdg.methods.sfa import NoisePlan
from fastdg.runtime.randomness import Purpose, generator
from fastdg.runtime.ranks import Shard


class Phase(NamedTuple):
    """What changes the work that a step asks of the device. Each phase has its own graph."""

    head_only: bool
    noisy: bool
    updates_covariance: bool
    of_method: Hashable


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
    rates: Tensor  # one for each group of the classifier's optimisers
    drawn: dict[str, Tensor]  # the objective's own, and the add-ons'
    method_phase: Hashable
    noise: NoisePlan | None  # None until SFA's warm-up is over

    @property
    def phase(self) -> Phase:
        noise = self.noise
        return Phase(self.head_only, noise is not None, bool(noise and noise.update_from), self.method_phase)

    def samples(self, subject: Subject = "label", multilabel: bool = False) -> Samples:
        shard = self.shard
        domains = torch.arange(shard.total, device=self.labels.device) // self.per_domain
        labels = shard.gather(self.labels) if subject == "label" else domains
        return Samples(
            self.step, labels, domains, self.per_domain, self.rng, shard, multilabel, self.drawn, self.method_phase
        )

    def split(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """This rank's rows, in micro-batches."""
        return list(zip(*(tensor.tensor_split(self.micro_batches) for tensor in tensors), strict=True))


class Planner:
    def __init__(self, config: Config, classifier: Learner, views: Views, micro_batches: int) -> None:
        self.config, self.classifier, self.views, self.micro_batches = config, classifier, views, micro_batches
        self.full_rates = [group["initial_lr"] for group in classifier.groups]

    def plan(self, batch: Batch) -> tuple[Plan, list[Stage]]:
        """The plan of the next step, on the host, and the policy's stages for the whole batch."""
        config, step, shard = self.config, batch.step, batch.shard
        weak, wider = self.views.draw(step, shard.total)
        factor = rate_factor(config.optim, step, config.train.steps)
        objective, sfa, noise = self.classifier.objective, self.classifier.sfa, None
        rng = generator(config.training_seed, step, Purpose.OBJECTIVE)
        drawn = dict(objective.draw_step(rng))
        for addon in self.classifier.addons.values():
            factor *= addon.rate_factor(step)
            drawn |= addon.plan_step(step)
        if sfa and step > config.sfa.warmup:
            noise = sfa.plan(shard, generator(config.training_seed, step, Purpose.XI))
        plan = Plan(
            step=step,
            rng=rng,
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
            drawn={name: as_tensor(each) for name, each in drawn.items()},
            method_phase=objective.phase_of(step),
            noise=noise,
        )
        return plan, wider

    def phases(self, steps: range) -> dict[Phase, int]:
        """Those that these steps can meet, each with the first step that is past the same warm-ups."""
        head_warmup, sfa, objective = self.config.train.head_warmup, self.config.sfa, self.classifier.objective
        changes = sorted(step for step in {steps.start, head_warmup + 1, sfa.warmup + 1} if step in steps)
        phases: dict[Phase, int] = {}
        for step in steps if overrides(objective, "phase_of") else changes:
            noisy = sfa.enabled and step > sfa.warmup
            updates = [False]
            if noisy and sfa.adaptive:
                updates = [True] if sfa.update_every == 1 else [False, True]
            for update in updates:
                phases.setdefault(Phase(step <= head_warmup, noisy, update, objective.phase_of(step)), step)
        return phases
