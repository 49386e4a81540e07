"""Hands a step's views to a learner's method, and steps its optimisers when the method says so."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from fastdg.common.errors import UserError, suggest
from fastdg.common.tracking import tracked
from fastdg.engine.forward import Forward
from fastdg.engine.learner import Learner
from fastdg.engine.plan import Plan
from fastdg.methods.algorithm import update_of
from fastdg.methods.gradient import Gradient
from fastdg.methods.objective import Samples, named_terms
from fastdg.methods.step import CLASSIFIER, Step
from fastdg.runtime.gradients import summed_gradients
from fastdg.runtime.ranks import ALONE

AGAIN = f"{CLASSIFIER}, again"

Losses = dict[str, Tensor]  # "loss" and its named terms. Each is this rank's part, so the ranks' parts add up


class Images(NamedTuple):
    """This rank's."""

    chosen: Tensor
    start: Tensor | None  # what the classifier's frozen part gave for them
    weak: Tensor
    wider: Tensor


def update(learner: Learner, images: Images, plan: Plan, scaler: GradScaler) -> Losses:
    batch = plan.samples(learner.subject, learner.model.multilabel)
    inputs, labels = learner.objective.mix(images.chosen, batch)
    _check_mixed(learner, inputs, labels, plan)
    if learner.subject == "label" and images.start is not None:
        inputs = images.start
    losses = Update(learner, plan, scaler, images._replace(chosen=inputs), replace(batch, labels=labels)).run()
    return losses if learner.subject == "label" else {f"domain_{name}": value for name, value in losses.items()}


class _Repeated(BaseException):
    """Ends a repeat where the classifier would step. A method's own `except Exception` must not catch it."""


class Update:
    """One call of the method on one batch. Its gradients are the loss scale times their true size."""

    def __init__(
        self, learner: Learner, plan: Plan, scaler: GradScaler, images: Images, batch: Samples, is_repeat: bool = False
    ) -> None:
        """A repeat only finds the classifier's gradient once more, for an add-on."""
        self.learner, self.plan, self.scaler, self.images, self.batch = learner, plan, scaler, images, batch
        self.is_repeat = is_repeat
        self.forward = Forward(learner, plan, images.chosen, batch, has_counted=is_repeat)
        self._stepped: set[str] = set()
        self._logged: dict[str, list[Tensor]] = defaultdict(list)
        self._of_views = Gradient()
        self._addons = [addon for addon in learner.addons.values() if addon.overrides("gradient")]
        if self._addons and not is_repeat:
            norms = learner.model.live_norms()
            self._buffers = [buffer.data for module in (learner.objective, *norms) for buffer in module.buffers()]
            self._began_with = [buffer.clone() for buffer in self._buffers], deepcopy(batch.rng)

    def run(self) -> Losses:
        learner, source = self.learner, f"{type(self.learner.objective).__name__}.update"
        for optimizer in learner.optimizers.values():
            optimizer.zero_grad()
        on_views = self._on_both_views()
        for step in self._steps():
            terms = named_terms(update_of(learner.objective)(step), source)
            self._log(next(iter(terms.values())), terms | self.forward.logged, step._share)
        for logged in on_views:
            self._log(*logged)
        if CLASSIFIER in self._stepped and self.forward.is_passed_over:
            raise UserError(
                f"{source} trains the classifier without SFA's noise or MIRO's term. Use `step.risk`, "
                "`step.features_and_sfa` or `step.sfa_gradient` in it, or turn those off."
            )
        self.forward.count_if_none_has()
        return {name: parts[0] if len(parts) == 1 else torch.stack(parts).sum() for name, parts in self._logged.items()}

    def _steps(self) -> Iterator[Step]:
        """A mean over samples, such as ERM's, is taken a part at a time. Then no part is gathered, or run twice."""
        learner, batch, shard = self.learner, self.batch, self.plan.shard
        shared = learner.model, learner.linear, self
        if not learner.is_mean_over_samples:
            yield Step(batch, *shared, self.images.chosen, shard.ranks, 1 / shard.ranks.count)
            return
        parts = self.plan.split(self.images.chosen, batch.labels[shard.rows], self.plan.domains)
        for number, (inputs, labels, domains) in enumerate(parts, 1):
            part = replace(batch, labels=labels, domains=domains)
            yield Step(part, *shared, inputs, ALONE, len(labels) / shard.total, _is_last=number == len(parts))

    def parameters(self, optimizer: str) -> list[Tensor]:
        """While only the head trains, the backbone's are left out."""
        learner = self.learner
        if optimizer not in learner.optimizers:
            raise UserError(f"there is no optimiser '{optimizer}'. {suggest(optimizer, learner.optimizers)}")
        held = set(learner.model.backbone.parameters() if self.plan.head_only and learner.subject == "label" else ())
        groups = learner.optimizers[optimizer].param_groups
        return [each for group in groups for each in group["params"] if each.requires_grad and each not in held]

    def backward(self, loss: Tensor, wanted: list[Tensor], is_last: bool) -> Gradient:
        """The parts' gradients add up on this rank. The last part gives the whole batch's."""
        with tracked("backward"):
            if wanted and is_last:
                return Gradient(summed_gradients(self.scaler.scale(loss), wanted, self.plan.shard.ranks))
            if wanted:
                torch.autograd.backward(self.scaler.scale(loss), inputs=wanted)
        return Gradient()

    def step(self, gradient: Gradient, optimizer: str) -> None:
        if optimizer in self._stepped:
            raise UserError(f"the optimiser '{optimizer}' steps twice. Add the gradients, or name another optimiser.")
        self._stepped.add(optimizer)
        if optimizer == CLASSIFIER:
            gradient += self._of_views
        gradient = Gradient({each: gradient[each] for each in self.parameters(optimizer) if each in gradient})
        if not gradient:
            raise UserError(f"the optimiser '{optimizer}' is given a gradient for none of its parameters.")
        if self.is_repeat:
            if optimizer == CLASSIFIER:
                raise _Repeated(gradient)
            return
        for addon in self._addons if optimizer == CLASSIFIER else ():
            gradient = addon.gradient(gradient, self._again, self.loss_scale())
        with tracked("optimiser"), gradient.as_grads():
            self.scaler.step(self.learner.optimizers[optimizer])  # it unscales, and skips a step that overflowed

    def step_again(self, gradient: Gradient) -> None:
        """No add-on acts on it. While the backbone is held, there may be nothing to move."""
        if CLASSIFIER not in self._stepped or AGAIN in self._stepped:
            raise UserError("`descend_again` comes once in a training step, after the classifier's first step.")
        self._stepped.add(AGAIN)
        if gradient:
            twin = object.__new__(type(self.learner.optimizer))  # the scaler lets each object step only once
            twin.__dict__ = self.learner.optimizer.__dict__
            with tracked("optimiser"), gradient.as_grads():
                self.scaler.step(twin)

    def loss_scale(self) -> Tensor:
        return self.scaler.scale(torch.ones((), device=self.learner.runtime.device))

    def _again(self) -> Gradient:
        """With the same draws on the host. It moves no other optimiser, and leaves no trace in any statistic."""
        values, rng = self._began_with
        batch = replace(self.batch, rng=deepcopy(rng))
        with _holding(self._buffers, values):
            try:
                Update(self.learner, self.plan, self.scaler, self.images, batch, is_repeat=True).run()
            except _Repeated as repeated:
                return Gradient(*repeated.args)
        raise UserError("the classifier took no step when this batch was repeated. Draw only from `batch.rng`.")

    def _on_both_views(self) -> list[tuple[Tensor, Losses, float]]:
        """`hooks.loss`, which is a mean over the images that it is given. Its gradient joins the classifier's."""
        if (view_loss := self.learner.view_loss) is None:
            return []
        logged, parts = [], self.plan.split(self.images.weak, self.images.wider, self.plan.labels)
        for number, (weak, wider, labels) in enumerate(parts, 1):
            terms = view_loss(weak, wider, labels, self.forward.student, self.forward.teacher)
            loss, share = torch.stack([*terms.values()]).sum(), len(labels) / self.plan.shard.total
            self._of_views = self.backward(share * loss, self.parameters(CLASSIFIER), is_last=number == len(parts))
            logged.append((loss, terms, share))
        return logged

    def _log(self, loss: Tensor, terms: Losses, share: float) -> None:
        for name, term in ({"loss": loss} | {f"loss_{name}": term for name, term in terms.items() if name}).items():
            self._logged[name].append(share * term.detach())


@contextmanager
def _holding(buffers: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    """The buffers have those values inside the block, and their own again afterwards."""
    own = [buffer.clone() for buffer in buffers]
    if buffers:
        torch._foreach_copy_(buffers, values)
    yield
    if buffers:
        torch._foreach_copy_(buffers, own)


def _check_mixed(learner: Learner, images: Tensor, labels: Tensor, plan: Plan) -> None:
    """Only a loss of the objective's own, in one process and without SFA, can make sense of another number of rows."""
    if (len(images), len(labels)) == (len(plan.shard), plan.shard.total):
        return
    if learner.sfa or plan.shard.ranks.count > 1 or learner.is_mean_over_samples:
        raise UserError(
            f"{learner.config.objective.name}: `mix` must give back {len(plan.shard)} images and {plan.shard.total} "
            f"labels, as many as it gets, and gives {len(images)} and {len(labels)}. To train on both views of each "
            "image, use hooks.loss."
        )
