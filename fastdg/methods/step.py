"""What every method trains with.

A method is written as if one process held the whole batch. Every process runs the same lines on the same values.
Only a pass through a network is shared out, and its outputs are gathered again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.methods.gradient import Gradient
from fastdg.methods.objective import Samples
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.synced_norm import has_unshared_statistics
from fastdg.runtime.ranks import Ranks, Shard

if TYPE_CHECKING:
    from fastdg.engine.update import Update

T = TypeVar("T")
Network = Callable[..., Tensor]
CLASSIFIER = "classifier"  # the name of the run's own optimiser


@dataclass(frozen=True)
class Step:
    """One training step of the whole job.

    Attributes:
        batch: The labels and domains of its images.
        classifier: The model that the run trains and saves.
        head: Its linear layer, which turns features into logits.
    """

    batch: Samples
    classifier: Classifier
    head: nn.Linear
    _update: "Update"
    _own: Tensor  # this process's rows of the views
    _ranks: Ranks  # those that share `batch`
    _share: float  # of the job's loss, that this process answers for with this step
    _is_last: bool = True  # false if it is a part of a batch, and another follows

    @cached_property
    def images(self) -> Tensor:
        """The whole batch's views, as floats from 0 to 1. Under DCAug they are the chosen ones."""
        images = self._ranks.shard(len(self.batch.labels)).gather(self._own)
        return images if images.is_floating_point() else images / 255

    def run(self, network: Network, *inputs: Tensor) -> Tensor:
        """Gives `network(*inputs)` in fp32. The rows are shared among the processes, and run in mixed precision."""
        learner, shard = self._update.learner, self._ranks.shard(len(inputs[0]))
        if shard.total < self._ranks.count:
            raise UserError(
                f"this method runs a network on {shard.total} images at a time, too few for {self._ranks.count} "
                "processes. Start fewer, or raise data.batch_per_domain."
            )
        count = micro_batches(shard, learner.config.train.micro_batch)
        is_split = count * self._ranks.count > 1
        if is_split and isinstance(network, nn.Module) and has_unshared_statistics(network, count > 1):
            raise UserError(
                f"the batch norm in {type(network).__name__} would see only a part of the batch. Use instance or group "
                "norm, or one process without train.micro_batch."
            )

        def on_part(*part: Tensor) -> Tensor:
            with learner.runtime.autocast(), tracked("forward"):
                output = network(*part)
            return output.to(torch.promote_types(output.dtype, torch.float32))

        parts = in_parts(on_part, count, *(tensor[shard.rows] for tensor in inputs))
        return shard.gather(parts[0] if count == 1 else torch.cat(parts))

    def features(self, images: Tensor, network: Classifier | None = None) -> Tensor:
        """The features that the head reads: the classifier's, or those of a network from `Setup.network`."""
        if network is None:
            return self.run(self._update.forward.features, images)
        return self.run(lambda own: network.head.prepare(network.features(own)), images)

    def logits(self, images: Tensor) -> Tensor:
        """The classifier's logits, without SFA's noise."""
        logits: Tensor = self.head(self.features(images))
        return logits

    def features_and_sfa(self, images: Tensor | None = None, head: Network | None = None) -> tuple[Tensor, Tensor]:
        """The features of a whole batch of views, and what SFA and MIRO add to the loss, which may be 0.

        Without `images`, they are the step's own. SFA's covariances follow the first batch that a step passes here.
        `head` replaces the classifier's in SFA's term.
        """
        shard = self._ranks.shard(len(self.batch.labels))
        if images is not None and len(images) != shard.total:
            raise UserError(
                f"`risk` and `features_and_sfa` take one view of each of the step's {shard.total} images, not "
                f"{len(images)}. Call them once for each view, or use `step.features`."
            )
        own = self._own if images is None else images[shard.rows]
        return self._update.forward.with_terms(own, self.batch.labels[shard.rows], shard, head or self.head)

    def risk(self, images: Tensor) -> Tensor:
        """The classifier's cross-entropy on a whole batch of views, plus the terms of SFA and MIRO."""
        features, sfa = self.features_and_sfa(images)
        return self.batch.cross_entropy(self.head(features)) + sfa

    def domain_risk(self, *domains: int | Tensor) -> Tensor:
        """The classifier's cross-entropy on those sources' images alone, with no other term."""
        rows = self.batch.rows_of(*domains)
        return self.batch.cross_entropy(self.logits(self.images[rows]), rows)

    def sfa_gradient(self) -> Gradient:
        """The gradient of the terms of SFA and MIRO alone, for a method whose own losses never see the whole batch."""
        return self.gradient(self.features_and_sfa(self.images)[1]) if self._update.forward.has_terms else Gradient()

    def gradient(self, loss: Tensor, *of: str | Tensor) -> Gradient:
        """The gradient of `loss` for each of those tensors, and for the parameters of each optimiser that is named.

        Without `of`, it is for the classifier's optimiser.
        """
        update = self._update
        named = ([each] if isinstance(each, Tensor) else update.parameters(each) for each in of or [CLASSIFIER])
        wanted = list(dict.fromkeys(tensor for tensors in named for tensor in tensors))
        scaled = update.backward(self._share * loss, wanted, is_last=True)
        return scaled * (1 / update.loss_scale()) if update.scaler.is_enabled() else scaled

    def apply(self, gradient: Gradient, optimizer: str = CLASSIFIER) -> None:
        """Takes that optimiser's step. Each can take one in a training step."""
        update = self._update
        update.step(gradient * update.loss_scale() if update.scaler.is_enabled() else gradient, optimizer)

    def descend(self, loss: Tensor, optimizer: str = CLASSIFIER) -> None:
        """Takes that optimiser's step on `loss`. No other optimiser's parameters move."""
        gradient = self._update.backward(self._share * loss, self._update.parameters(optimizer), self._is_last)
        if self._is_last:
            self._update.step(gradient, optimizer)

    def descend_again(self, loss: Tensor) -> None:
        """A second step of the classifier's optimiser, after its first. Only what `loss` depends on moves."""
        update = self._update
        update.step_again(update.backward(self._share * loss, update.parameters(CLASSIFIER), is_last=True))

    @contextmanager
    def inner_step(self, gradient: Gradient, optimizer: str = CLASSIFIER, rate: float | None = None) -> Iterator[None]:
        """Inside the block, the parameters have taken a step on `gradient`. Afterwards they are as they were.

        It is the first step of a new optimiser like the named one, or with a `rate`, a step of plain gradient descent.
        A gradient that is taken inside the block is first-order. Batch norm's statistics are put back too.
        """
        moved = Gradient({each: gradient[each] for each in self._update.parameters(optimizer) if each in gradient})
        if self._update.scaler.is_enabled():  # an overflow must not turn the weights, and so the losses, into NaN
            moved = Gradient({parameter: value.nan_to_num(0, 0, 0) for parameter, value in moved.items()})
        statistics = [buffer for norm in self.classifier.live_norms() for buffer in norm.buffers()]
        with torch.no_grad():
            before = [tensor.clone() for tensor in (*moved, *statistics)]
            if rate is None:
                like = self._update.learner.optimizers[optimizer]
                new = type(like)([dict(group) for group in like.param_groups], like.defaults["lr"])
                new._warned_capturable_if_run_uncaptured = True
                with moved.as_grads():
                    new.step()
            else:
                torch._foreach_add_([*moved], [*moved.values()], alpha=-rate)
        yield
        with torch.no_grad():
            torch._foreach_copy_([*moved, *statistics], before)


def micro_batches(shard: Shard, micro_batch: int | None) -> int:
    """How many parts a process makes of its rows. It is the same on every rank."""
    return -(-shard.total // (shard.ranks.count * micro_batch)) if micro_batch else 1


def in_parts(function: Callable[..., T], count: int, *inputs: Tensor) -> list[T]:
    """Of several parts, none is kept for the backward pass. Each is run again there."""
    if count == 1:
        return [function(*inputs)]
    parts = zip(*(tensor.tensor_split(min(count, len(tensor))) for tensor in inputs), strict=True)
    return [checkpoint(function, *part, use_reentrant=False) for part in parts]
