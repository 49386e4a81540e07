"""Hands a step to an `Algorithm`, in place of the usual backward pass and optimiser step."""

import torch
from torch import Tensor
from torch.amp import GradScaler

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.engine.backward import Losses, samples, single_classes, unchanged
from fastdg.engine.learner import Learner
from fastdg.engine.optimizers import rate_factor, scale_rates
from fastdg.engine.plan import Plan
from fastdg.methods.algorithm import Algorithm
from fastdg.methods.objective import named_terms
from fastdg.methods.update import Step, micro_batches


def own_update(learner: Learner, chosen: Tensor, plan: Plan, scaler: GradScaler) -> Losses:
    config, model, objective = learner.config, learner.model, learner.objective
    assert isinstance(objective, Algorithm)
    for optimizer in learner.own_optimizers.values():
        scale_rates(optimizer, rate_factor(config.optim, plan.step, config.train.steps))
    passes = _Passes(learner, plan)
    step = Step(
        *(plan.shard.gather(chosen) / 255, samples("label", plan, model.multilabel), model, learner.linear, passes),
        _optimizers=learner.optimizers,
        _held_still=frozenset(model.backbone.parameters() if plan.head_only else ()),
        _runtime=learner.runtime,
        _scaler=scaler,
        _micro_batch=config.train.micro_batch,
    )
    source = f"{type(objective).__name__}.update"
    terms = {
        name: term.detach() / plan.shard.ranks.count
        for name, term in named_terms(objective.update(step), source).items()
    }

    if passes.sfa_weight is not None and not passes.has_counted:
        if step.has_trained_classifier:
            raise UserError(
                f"{source} trains the classifier without SFA's noise. Use `step.risk`, `step.features_and_sfa` or "
                "`step.sfa_gradient` in it, or set sfa.enabled=false."
            )
        passes.count_batch(chosen)
    return {"loss": next(iter(terms.values()))} | {f"loss_{name}": term for name, term in terms.items() if name}


class _Passes:
    """SFA's covariances count one batch a step, however many go through its noise."""

    def __init__(self, learner: Learner, plan: Plan) -> None:
        self.learner, self.plan = learner, plan
        self.sfa_weight = learner.config.sfa.gamma if plan.noise else None
        self.has_counted = False
        self.parts = micro_batches(plan.shard.total, plan.shard.ranks.count, learner.config.train.micro_batch)

    def features(self, images: Tensor) -> Tensor:
        passes = self.learner.passes
        return self.learner.model.head.prepare(passes.above(passes.below(images, unchanged), unchanged))

    def before_noise(self, images: Tensor) -> None:
        """A batch counts before its ξ is drawn. In micro-batches, that takes a pass of its own."""
        if self.parts > 1 and not self.has_counted:
            self.count_batch(images[self.plan.shard.rows])

    def clean_and_noisy(self, images: Tensor, labels: Tensor) -> Tensor:
        passes, sfa, head = self.learner.passes, self.learner.sfa, self.learner.model.head
        assert sfa is not None
        z, *around = passes.below(images, unchanged)
        clean = head.prepare(passes.above([z, *around], unchanged))
        z_hat = sfa(z, single_classes(labels), self.plan.noise, [] if self.has_counted else None)
        self.has_counted = True
        return torch.stack([clean, head.prepare(passes.above([z_hat, *around], unchanged, noisy=True))], dim=1)

    @torch.no_grad()
    def count_batch(self, own: Tensor) -> None:
        learner, plan, means = self.learner, self.plan, list[Tensor]()
        self.has_counted = True
        if not (learner.sfa and learner.sfa.covariance and plan.noise):
            return
        parts = (values.tensor_split(min(self.parts, len(values))) for values in (own, plan.labels))
        for images, labels in zip(*parts, strict=True):
            with learner.runtime.autocast(), tracked("forward"):
                learner.sfa(learner.passes.below(images, unchanged)[0], single_classes(labels), plan.noise, means)
        with tracked("covariance"):
            learner.sfa.observe(torch.cat(means), single_classes(plan.labels), plan.noise)
