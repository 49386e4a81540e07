"""What `Algorithm.update` works with.

An algorithm is written as if one process held the whole batch. Every process runs the same lines on the same values.
Only a pass through a network is shared out, and its outputs are gathered again.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from fastdg.common.errors import UserError, suggest
from fastdg.common.tracking import tracked
from fastdg.methods.gradient import Gradient
from fastdg.methods.objective import Samples
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.synced_norm import has_unshared_statistics
from fastdg.runtime.device import Runtime

Network = Callable[..., Tensor]
CLASSIFIER = "classifier"  # the name of the run's own optimiser


class ClassifierPasses(Protocol):
    """The classifier's own way through its backbone, for some of one process's images."""

    sfa_weight: float | None  # γ, in a step that has noise

    def features(self, images: Tensor) -> Tensor: ...

    def clean_and_noisy(self, images: Tensor, labels: Tensor) -> Tensor:
        """The features without and with SFA's noise, as [N, 2, F]."""

    def before_noise(self, images: Tensor) -> None:
        """It gets the whole batch."""


@dataclass(frozen=True)
class Step:
    """One training step of the whole job.

    Attributes:
        images: The whole batch's views, as floats from 0 to 1. Under DCAug they are the chosen ones.
        batch: Their labels and domains.
        classifier: The model that the run trains and saves.
        head: Its linear layer, which turns features into logits.
    """

    images: Tensor
    batch: Samples
    classifier: Classifier
    head: nn.Linear
    _passes: ClassifierPasses
    _optimizers: Mapping[str, Optimizer]
    _held_still: frozenset[Tensor]  # the backbone's weights, while only the head trains
    _runtime: Runtime
    _scaler: GradScaler
    _micro_batch: int | None
    _stepped: set[str] = field(default_factory=set)

    def run(self, network: Network, *inputs: Tensor) -> Tensor:
        """Gives `network(*inputs)` in fp32. The rows are shared among the processes, and run in mixed precision."""
        ranks, total = self._runtime.ranks, len(inputs[0])
        if total < ranks.count:
            raise UserError(
                f"this method runs a network on {total} images at a time, too few for {ranks.count} processes. "
                "Start fewer, or raise data.batch_per_domain."
            )
        shard = ranks.shard(total)
        count = micro_batches(total, ranks.count, self._micro_batch)
        if count * ranks.count > 1 and isinstance(network, nn.Module) and has_unshared_statistics(network, count > 1):
            raise UserError(
                f"the batch norm in {type(network).__name__} would see only a part of the batch. Use instance or group "
                "norm, or one process without train.micro_batch."
            )

        def on_part(*part: Tensor) -> Tensor:
            with self._runtime.autocast(), tracked("forward"):
                output = network(*part)
            return output.to(torch.promote_types(output.dtype, torch.float32))

        own = [tensor[shard.rows] for tensor in inputs]
        if count == 1:
            return shard.gather(on_part(*own))
        parts = zip(*(tensor.tensor_split(min(count, len(shard))) for tensor in own), strict=True)
        return shard.gather(torch.cat([checkpoint(on_part, *part, use_reentrant=False) for part in parts]))

    def features(self, images: Tensor, network: Classifier | None = None) -> Tensor:
        """The features that the head reads: the classifier's, or those of a network from `Setup.network`."""
        if network is None:
            return self.run(self._passes.features, images)
        return self.run(lambda own: network.head.prepare(network.features(own)), images)

    def logits(self, images: Tensor) -> Tensor:
        """The classifier's logits, without SFA's noise."""
        logits: Tensor = self.head(self.features(images))
        return logits

    def features_and_sfa(self, images: Tensor, head: Network | None = None) -> tuple[Tensor, Tensor]:
        """The features of a whole batch of views, and SFA's term of the loss, which is 0 in a step without noise.

        SFA's covariances follow the first batch that a step passes here. `head` replaces the classifier's in that term.
        """
        if self._passes.sfa_weight is None:
            return self.features(images), images.new_zeros(())
        self._passes.before_noise(images)
        clean, noisy = self.run(self._passes.clean_and_noisy, images, self.batch.labels).unbind(dim=1)
        return clean, self._passes.sfa_weight * self.batch.cross_entropy((head or self.head)(noisy))

    def risk(self, images: Tensor) -> Tensor:
        """The classifier's cross-entropy on a whole batch of views, plus SFA's term."""
        features, sfa = self.features_and_sfa(images)
        return self.batch.cross_entropy(self.head(features)) + sfa

    def domain_risk(self, *domains: int) -> Tensor:
        """The classifier's cross-entropy on those sources' images alone, without SFA's term."""
        rows = self.batch.rows_of(*domains)
        return self.batch.cross_entropy(self.logits(self.images[rows]), rows)

    def sfa_gradient(self) -> Gradient:
        """The gradient of SFA's term alone, for a method whose own losses never see the whole batch."""
        return Gradient() if self._passes.sfa_weight is None else self.gradient(self.features_and_sfa(self.images)[1])

    def gradient(self, loss: Tensor, *of: str | Tensor) -> Gradient:
        """The gradient of `loss` for each of those tensors, and for the parameters of each optimiser that is named.

        Without `of`, it is for the classifier's optimiser.
        """
        named = ([each] if isinstance(each, Tensor) else self._parameters(each) for each in of or [CLASSIFIER])
        wanted = list(dict.fromkeys(tensor for tensors in named for tensor in tensors))
        ranks = self._runtime.ranks
        with tracked("backward"):
            # Every process has the whole loss, so each one answers for an equal share of it.
            found = torch.autograd.grad(self._scaler.scale(loss / ranks.count), wanted, allow_unused=True)
        reached = {tensor: value for tensor, value in zip(wanted, found, strict=True) if value is not None}
        values: Sequence[Tensor] = [*reached.values()]
        if ranks.count > 1 and values:
            flat = ranks.sum(torch.cat([value.flatten() for value in values]))
            values = flat.split([value.numel() for value in values])
        if self._scaler.is_enabled() and values:
            values = torch._foreach_div(list(values), self._loss_scale())
        return Gradient(zip(reached, map(_laid_out_as, reached, values), strict=True))

    def apply(self, gradient: Gradient, optimizer: str = CLASSIFIER) -> None:
        """Takes that optimiser's step. Each can take one in a training step."""
        if optimizer in self._stepped:
            raise UserError(f"the optimiser '{optimizer}' steps twice. Add the gradients, or name another optimiser.")
        self._stepped.add(optimizer)
        own = {parameter: gradient[parameter] for parameter in self._parameters(optimizer) if parameter in gradient}
        if not own:
            raise UserError(f"the optimiser '{optimizer}' is given a gradient for none of its parameters.")
        values: Sequence[Tensor] = [*own.values()]
        if self._scaler.is_enabled():  # the scaler skips a step that overflowed, and expects to unscale it
            values = torch._foreach_mul(list(values), self._loss_scale())
        with tracked("optimiser"), _as_grads(own, values):
            self._scaler.step(self._optimizers[optimizer])

    def descend(self, loss: Tensor, optimizer: str = CLASSIFIER) -> None:
        """Takes that optimiser's step on `loss`. No other optimiser's parameters move."""
        self.apply(self.gradient(loss, optimizer), optimizer)

    @contextmanager
    def inner_step(self, gradient: Gradient, optimizer: str = CLASSIFIER, rate: float | None = None) -> Iterator[None]:
        """Inside the block, the parameters have taken a step on `gradient`. Afterwards they are as they were.

        It is the first step of a new optimiser like the named one, or with a `rate`, a step of plain gradient descent.
        A gradient that is taken inside the block is first-order. Batch norm's statistics are put back too.
        """
        moved = [parameter for parameter in self._parameters(optimizer) if parameter in gradient]
        values = [gradient[parameter] for parameter in moved]
        if self._scaler.is_enabled():  # an overflow must not turn the weights, and so the logged losses, into NaN
            values = [value.nan_to_num(0, 0, 0) for value in values]
        statistics = [buffer for norm in self.classifier.batch_norms() if norm.training for buffer in norm.buffers()]
        with torch.no_grad():
            before = [tensor.clone() for tensor in (*moved, *statistics)]
            if rate is None:
                like = self._optimizers[optimizer]
                groups = [group | {"capturable": False} for group in like.param_groups]
                with _as_grads(moved, values):
                    type(like)(groups, like.defaults["lr"]).step()
            else:
                torch._foreach_add_(moved, values, alpha=-rate)
        yield
        with torch.no_grad():
            torch._foreach_copy_([*moved, *statistics], before)

    @property
    def has_trained_classifier(self) -> bool:
        return CLASSIFIER in self._stepped

    def _parameters(self, optimizer: str) -> list[Tensor]:
        if optimizer not in self._optimizers:
            raise UserError(f"there is no optimiser '{optimizer}'. {suggest(optimizer, self._optimizers)}")
        groups = self._optimizers[optimizer].param_groups
        return [parameter for group in groups for parameter in group["params"] if parameter not in self._held_still]

    def _loss_scale(self) -> Tensor:
        return self._scaler.scale(self.images.new_ones(()))


def micro_batches(rows: int, processes: int, micro_batch: int | None) -> int:
    """How many parts each process makes of its share of those rows."""
    return -(-rows // (processes * micro_batch)) if micro_batch else 1


def _laid_out_as(tensor: Tensor, values: Tensor) -> Tensor:
    """A fused optimiser walks through a parameter and its gradient in the order of their memory."""
    if (values.shape, values.stride()) == (tensor.shape, tensor.stride()):
        return values
    return torch.empty_like(tensor).copy_(values.reshape(tensor.shape))


@contextmanager
def _as_grads(parameters: Collection[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.grad = value
    yield
    for parameter in parameters:
        parameter.grad = None
