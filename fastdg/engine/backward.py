"""A learner's loss on one step's images, and its backward pass, however the batch is split."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.engine.learner import Learner
from fastdg.engine.passes import Tapped
from fastdg.engine.plan import Plan
from fastdg.methods.dcaug import Task
from fastdg.methods.objective import Samples, is_mean_over_samples, named_terms
from fastdg.methods.sam import perturbed
from fastdg.methods.sfa import noisy_loss

Losses = dict[str, Tensor]  # "loss" and its named terms. Each is this rank's part, so the ranks' parts add up


class MicroBatch(NamedTuple):
    inputs: Tensor  # images, or what the frozen part gave for them
    labels: Tensor
    domains: Tensor


class Forward(NamedTuple):
    features: Tensor  # as the linear layer sees them
    sfa_loss: Tensor | float
    miro_term: Losses  # empty without MIRO
    set_aside: list[Tensor]  # a micro-batch's spatial means, which SFA counts once it has the whole batch's


def backward(
    learner: Learner,
    images: Tensor,
    start: Tensor | None,
    views: tuple[Tensor, Tensor],
    plan: Plan,
    scaler: torch.amp.GradScaler,
) -> Losses:
    """Leaves the whole batch's gradient in the learner.

    `views` are the two that `images` were chosen from. `start` is what the classifier's frozen part gave for them.
    """
    batch = samples(learner.task, plan, learner.model.multilabel)
    images, labels = learner.objective.mix(images, batch)
    _check_mixed(learner, images, labels, plan)
    inputs = images if start is None or learner.task == "domain" else start
    parts = [MicroBatch(*part) for part in _split(plan, inputs, labels[plan.shard.rows], plan.domains)]

    passes = _Backward(learner, plan, replace(batch, labels=labels), scaler)
    has_sam = learner.task == "label" and learner.config.sam.kind != "none"
    losses = passes.twice(parts, views) if has_sam else passes.once(parts, views)
    prefix = "" if learner.task == "label" else f"{learner.task}_"
    return {prefix + name: value for name, value in losses.items()}


def samples(task: Task, plan: Plan, multilabel: bool = False) -> Samples:
    domains = torch.arange(plan.shard.total, device=plan.labels.device) // plan.per_domain
    labels = plan.shard.gather(plan.labels) if task == "label" else domains
    return Samples(plan.step, labels, domains, plan.per_domain, plan.rng, plan.shard, multilabel)


@dataclass(frozen=True)
class _Backward:
    learner: Learner
    plan: Plan
    batch: Samples
    scaler: torch.amp.GradScaler
    is_repeat: bool = False  # SAM's second pass over the batch, which SFA must not count again

    def once(self, parts: Sequence[MicroBatch], views: tuple[Tensor, Tensor]) -> Losses:
        on_views = self.on_both_views(*views)
        self.update_covariance_first(parts)
        is_mean = is_mean_over_samples(self.learner.objective)
        return _total([*(self.part_by_part(parts) if is_mean else self.whole_batch(parts)), *on_views])

    def twice(self, parts: Sequence[MicroBatch], views: tuple[Tensor, Tensor]) -> Losses:
        """SAM's two passes. The second has the same draws on the host, and leaves no trace in any statistic."""
        learner = self.learner
        again = replace(self, batch=replace(self.batch, rng=deepcopy(self.batch.rng)), is_repeat=True)
        norms = [norm for norm in learner.model.batch_norms() if norm.training]
        buffers = [buffer for module in (learner.objective, *norms) for buffer in module.buffers()]
        before = [buffer.clone() for buffer in buffers]
        losses = self.once(parts, views)
        loss_scale = self.scaler.scale(torch.ones((), device=learner.runtime.device))
        with _holding(buffers, before), perturbed(learner.trained, learner.config.sam, loss_scale):
            again.once(parts, views)
        return losses

    def part_by_part(self, parts: Sequence[MicroBatch]) -> list[Losses]:
        """For a mean over samples, such as ERM's, where no part needs another."""
        losses: list[Losses] = []
        set_aside: list[Tensor] = []
        for part in parts:
            forward = self._forward(part)
            set_aside += forward.set_aside
            last = part is parts[-1]
            if last:
                self._observe(set_aside, parts, update=False)
            terms = self._objective(forward.features, replace(self.batch, labels=part.labels, domains=part.domains))
            terms = terms | forward.miro_term
            weight = len(part.labels) / self.plan.shard.total
            loss = (torch.stack([*terms.values()]).sum() + forward.sfa_loss) * weight
            self._backward(loss, last)
            losses.append(_logged(loss, {name: weight * term for name, term in terms.items()}))
        return losses

    def whole_batch(self, parts: Sequence[MicroBatch]) -> list[Losses]:
        """Every rank works out the same loss from all the features. Parts are run again in the backward pass."""
        run = partial(checkpoint, self._forward, use_reentrant=False) if len(parts) > 1 else self._forward
        forwards = [run(part) for part in parts]
        self._observe([means for forward in forwards for means in forward.set_aside], parts, update=False)
        shard = self.plan.shard
        features = shard.gather(torch.cat([forward.features for forward in forwards]))
        terms = {name: term / shard.ranks.count for name, term in self._objective(features, self.batch).items()}
        weighted = [(len(forward.features) / shard.total, forward) for forward in forwards]
        terms |= _total([{name: w * term for name, term in forward.miro_term.items()} for w, forward in weighted])
        loss = torch.stack([*terms.values()]).sum() + sum(w * forward.sfa_loss for w, forward in weighted)
        # Every rank has to exchange the same gradients, even of something that its loss leaves out at this step.
        self._backward(loss + 0 * sum(value.sum() for value in (features, *self.learner.beside_backbone)), last=True)
        return [_logged(loss, terms)]

    def on_both_views(self, weak: Tensor, wider: Tensor) -> list[Losses]:
        """`hooks.loss`, which is a mean over the images that it is given."""
        learner, losses = self.learner, list[Losses]()
        if learner.view_loss is None:
            return losses
        for part_weak, part_wider, labels in _split(self.plan, weak, wider, self.plan.labels):
            terms = learner.view_loss(part_weak, part_wider, labels, self._student, self._teacher)
            terms = {name: len(labels) / self.plan.shard.total * term for name, term in terms.items()}
            loss = torch.stack([*terms.values()]).sum()
            self._backward(loss, last=False)
            losses.append(_logged(loss, terms))
        return losses

    def _student(self, images: Tensor) -> Tensor:
        passes = self.learner.passes
        with self.learner.runtime.autocast(), tracked("forward"):
            pooled = passes.above(passes.below(images, unchanged), unchanged)
        return self.learner.model.head.forward(self._to_head(pooled))

    def _teacher(self, images: Tensor) -> Tensor:
        with self.learner.runtime.autocast(), torch.no_grad(), tracked("forward"):
            return self.learner.for_inference(averaged=True).forward(images)

    def update_covariance_first(self, parts: Sequence[MicroBatch]) -> None:
        """A batch that updates Σ does so before any ξ is drawn. In micro-batches that takes a pass of its own."""
        sfa, noise = self.learner.sfa, self.plan.noise
        if not (sfa and noise and noise.update_from and len(parts) > 1) or self.is_repeat:
            return
        set_aside: list[Tensor] = []
        for part in parts:
            with self.learner.runtime.autocast():
                with tracked("forward"):
                    z = self.learner.passes.below(part.inputs, self._at_layer)[0]
                sfa(
                    z.detach(), single_classes(part.labels), noise, set_aside
                )  # under no_grad, `below` would compile again
        self._observe(set_aside, parts, update=True)

    def _forward(self, part: MicroBatch) -> Forward:
        learner, head, noise = self.learner, self.learner.model.head, self.plan.noise
        tapped: Tapped = {}
        with learner.runtime.autocast(), tracked("forward"):
            z, *around = learner.passes.below(part.inputs, self._at_layer, tapped)
            pooled = learner.passes.above([z, *around], self._at_layer, tapped)
        features = head.prepare(self._to_head(pooled))
        miro_term = self._miro(part.inputs, tapped)
        if learner.sfa is None or noise is None:
            return Forward(features, 0.0, miro_term, [])

        set_aside: list[Tensor] = []
        counts_at_once = self.plan.micro_batches == 1 and not self.is_repeat
        with learner.runtime.autocast():
            z_hat = learner.sfa(z, single_classes(part.labels), noise, None if counts_at_once else set_aside)
            with tracked("forward"):
                pooled = learner.passes.above([z_hat, *around], self._at_layer, noisy=True)
        sfa_loss = noisy_loss(head(self._to_head(pooled)), part.labels, learner.config.sfa.gamma, self.batch.multilabel)
        return Forward(features, sfa_loss, miro_term, [] if self.is_repeat else set_aside)

    def _miro(self, inputs: Tensor, tapped: Tapped) -> Losses:
        learner, pretrained = self.learner, Tapped()
        if learner.miro is None or self.plan.head_only:
            return {}
        with torch.no_grad(), learner.runtime.autocast(), tracked("forward"):
            learner.pretrained_passes.above([inputs], unchanged, pretrained)
        with tracked("objective"):
            return {"miro": learner.miro(tapped, pretrained)}

    def _observe(self, set_aside: list[Tensor], parts: Sequence[MicroBatch], update: bool) -> None:
        """Counts the micro-batches once: before training on them if they update Σ, and otherwise afterwards."""
        sfa, noise = self.learner.sfa, self.plan.noise
        if sfa and noise and set_aside and bool(noise.update_from) == update:
            with tracked("covariance"):
                sfa.observe(torch.cat(set_aside), torch.cat([single_classes(part.labels) for part in parts]), noise)

    def _objective(self, features: Tensor, batch: Samples) -> dict[str, Tensor]:
        objective = self.learner.objective
        with tracked("objective"):
            return named_terms(objective.loss(features, self.learner.linear, batch), f"{type(objective).__name__}.loss")

    def _at_layer(self, z: Tensor) -> Tensor:
        return self.learner.objective.at_layer(z, self.batch)

    def _to_head(self, pooled: Tensor) -> Tensor:
        """While only the head trains, no gradient reaches the backbone."""
        return pooled.detach() if self.plan.head_only and self.learner.task == "label" else pooled

    def _backward(self, loss: Tensor, last: bool) -> None:
        with tracked("backward"):
            self.learner.gradients.backward(self.scaler.scale(loss), last)


@contextmanager
def _holding(buffers: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    """The buffers have those values inside the block, and their own again afterwards."""
    own = [buffer.clone() for buffer in buffers]
    if buffers:
        torch._foreach_copy_(buffers, values)
    yield
    if buffers:
        torch._foreach_copy_(buffers, own)


def _split(plan: Plan, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.tensor_split(plan.micro_batches) for tensor in tensors), strict=True)


def _check_mixed(learner: Learner, images: Tensor, labels: Tensor, plan: Plan) -> None:
    """Only a loss of the objective's own, in one process and without SFA, can make sense of another number of rows."""
    if (len(images), len(labels)) == (len(plan.shard), plan.shard.total):
        return
    if learner.sfa or plan.shard.ranks.count > 1 or is_mean_over_samples(learner.objective):
        raise UserError(
            f"{learner.config.objective.name}: `mix` must give back {len(plan.shard)} images and {plan.shard.total} "
            f"labels, as many as it gets, and gives {len(images)} and {len(labels)}. To train on both views of each "
            "image, use hooks.loss."
        )


def unchanged(z: Tensor) -> Tensor:
    return z


def _total(losses: list[Losses]) -> Losses:
    names = dict.fromkeys(name for each in losses for name in each)
    return {name: torch.stack([each[name] for each in losses if name in each]).sum() for name in names}


def _logged(loss: Tensor, terms: dict[str, Tensor]) -> Losses:
    return {"loss": loss.detach()} | {f"loss_{name}": term.detach() for name, term in terms.items() if name}


def single_classes(labels: Tensor) -> Tensor:
    """For ξ, a blend belongs to its larger part. A run with several labels has no ξ."""
    return labels.argmax(dim=1) if labels.ndim > 1 else labels
