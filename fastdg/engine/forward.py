"""The classifier's passes in one step: the clean one, SFA's noisy one, and the terms that add-ons take from them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastdg.common.tracking import tracked
from fastdg.engine.learner import Learner
from fastdg.engine.passes import Tapped, unchanged
from fastdg.engine.plan import Plan
from fastdg.methods.objective import Samples
from fastdg.methods.sfa import noisy_loss
from fastdg.methods.step import in_parts, micro_batches
from fastdg.runtime.ranks import Shard

Head = Callable[[Tensor], Tensor]


class Forward:
    """SFA's covariances count one batch a step, however many go through its noise, and in however many parts."""

    def __init__(self, learner: Learner, plan: Plan, inputs: Tensor, batch: Samples, has_counted: bool) -> None:
        """`inputs` are this rank's views, as the passes take them."""
        self.learner, self.plan, self.inputs, self.batch = learner, plan, inputs, batch
        self.noise = plan.noise if learner.sfa else None
        addons = {} if plan.head_only else learner.addons
        self.addons = {name: addon for name, addon in addons.items() if addon.overrides("loss")}
        self.has_terms = self.is_passed_over = bool(self.noise or self.addons)
        self.logged: dict[str, Tensor] = {}  # the add-ons' terms
        self._at_layer = lambda z: learner.objective.at_layer(z, batch)
        self._is_split = micro_batches(plan.shard, learner.config.train.micro_batch) > 1
        self._has_counted = has_counted or not (self.noise and learner.config.sfa.adaptive)
        self._means: list[Tensor] = []  # of the parts so far

    def features(self, inputs: Tensor) -> Tensor:
        passes = self.learner.passes
        return self.learner.model.head.prepare(passes.above(passes.below(inputs, self._at_layer), self._at_layer))

    def student(self, images: Tensor) -> Tensor:
        passes = self.learner.passes
        with self.learner.runtime.autocast(), tracked("forward"):
            return self.learner.model.head.forward(passes.above(passes.below(images, unchanged), unchanged))

    def teacher(self, images: Tensor) -> Tensor:
        with self.learner.runtime.autocast(), torch.no_grad(), tracked("forward"):
            return self.learner.for_inference(averaged=True).forward(images)

    def with_terms(self, inputs: Tensor, labels: Tensor, shard: Shard, head: Head) -> tuple[Tensor, Tensor]:
        """From this rank's rows of `shard`: the features of them all, and the sum of SFA's term and the add-ons'."""
        if self._is_split and self.noise and self.noise.update_from:
            # A batch that updates Σ does so before any ξ is drawn. In micro-batches that takes a pass of its own.
            self.count_if_none_has(inputs if len(inputs) == len(self.inputs) else None)
        counts_itself = not (self._has_counted or self._is_split)
        count = micro_batches(shard, self.learner.config.train.micro_batch)
        parts = in_parts(partial(self._part, head, counts_itself), count, inputs, labels)
        self._has_counted |= counts_itself
        self._observe([means for _, _, set_aside in parts for means in set_aside])
        self.is_passed_over = False

        features = shard.gather(torch.cat([own for own, _, _ in parts]))
        if not self.has_terms:
            return features, features.new_zeros(())
        terms = shard.ranks.sum(torch.stack([len(own) / shard.total * each for own, each, _ in parts]).sum(dim=0))
        self.logged = dict(zip(self.addons, terms.detach(), strict=False))
        return features, terms.sum()

    def _part(
        self, head: Head, counts_itself: bool, inputs: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Its features, its terms, and the spatial means that SFA has yet to count."""
        learner, passes, autocast = self.learner, self.learner.passes, self.learner.runtime.autocast
        tapped, pretrained, set_aside = Tapped(), Tapped(), list[Tensor]()
        with autocast(), tracked("forward"):
            z, *around = passes.below(inputs, self._at_layer, tapped)
            pooled = passes.above([z, *around], self._at_layer, tapped)
        features = learner.model.head.prepare(pooled)
        if tapped and self.addons:
            with torch.no_grad(), autocast(), tracked("forward"):
                learner.pretrained_passes.above([inputs], unchanged, pretrained)
        with tracked("objective"):
            terms = [addon.loss(tapped, pretrained) for addon in self.addons.values()]
        if learner.sfa and self.noise:
            with autocast():
                z_hat = learner.sfa(z, _single_classes(labels), self.noise, None if counts_itself else set_aside)
                with tracked("forward"):
                    pooled = passes.above([z_hat, *around], self._at_layer, noisy=True)
            logits = head(learner.model.head.prepare(pooled))
            terms.append(noisy_loss(logits, labels, learner.config.sfa.gamma, self.batch.task))
        return features, torch.stack(terms) if terms else features.new_empty(0), set_aside

    def count_if_none_has(self, inputs: Tensor | None = None) -> None:
        """Counts those images of this rank's, or else the step's own."""
        learner, means = self.learner, list[Tensor]()
        if self._has_counted or learner.sfa is None:
            return
        for part, labels in self.plan.split(self.inputs if inputs is None else inputs, self._own_classes()):
            with learner.runtime.autocast():  # under no_grad, `below` would compile again
                with tracked("forward"):
                    z = learner.passes.below(part, self._at_layer)[0].detach()
                learner.sfa(z, labels, self.noise, means)
        self._observe(means)

    def _observe(self, means: list[Tensor]) -> None:
        if self._has_counted or not (self.learner.sfa and self.noise):
            return
        self._means += means
        if sum(map(len, self._means)) == len(self.inputs):
            with tracked("covariance"):
                self.learner.sfa.observe(torch.cat(self._means), self._own_classes(), self.noise)
            self._has_counted = True

    def _own_classes(self) -> Tensor:
        return _single_classes(self.batch.labels[self.plan.shard.rows])


def _single_classes(labels: Tensor) -> Tensor:
    """For ξ, a blend belongs to its larger part. A run with several labels has no ξ."""
    return labels.argmax(dim=1) if labels.ndim > 1 else labels
