"""Folds frozen batch norm into the convolution before it, which saves a pass over every activation.

    BN(conv(x; w)) = conv(x; w · s) + (shift − mean · s),    s = scale / √(variance + ε)

The folded weight is worked out in each forward pass, so BN's scale and shift still get their gradients. Modules
change class in place, and every parameter keeps its name.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn

from fastdg.kernels.weight_gradient import convolve, product_is_faster
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.synced_norm import SyncedNorm, SyncedNormAct


class FoldedConv(nn.Conv2d):
    absorbed: tuple[Any]  # the batch norm, in a tuple so that it is not registered a second time

    def forward(self, x: Tensor) -> Tensor:
        if product_is_faster(self, x):
            return convolve(
                x, self.weight, self._scale()[:, None, None, None], self.folded_bias(), self.stride, self.padding
            )
        y: Tensor = self._conv_forward(x, self.folded_weight(), self.folded_bias())
        return y

    def folded_weight(self) -> Tensor:
        return self.weight * self._scale()[:, None, None, None]

    def folded_bias(self) -> Tensor:
        (norm,) = self.absorbed
        offset = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        bias: Tensor = norm.bias - offset * self._scale()
        return bias

    def _scale(self) -> Tensor:
        (norm,) = self.absorbed
        scale: Tensor = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        return scale


class AbsorbedNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return x


class AbsorbedNormAct(BatchNormAct2d):
    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.act(self.drop(x))
        return activated


ABSORBED: dict[type, type] = {nn.BatchNorm2d: AbsorbedNorm, BatchNormAct2d: AbsorbedNormAct}
ABSORBED |= {SyncedNorm: AbsorbedNorm, SyncedNormAct: AbsorbedNormAct}


def fold_frozen_bn(model: Classifier, keep: Collection[nn.Module] = ()) -> None:
    if model.config.freeze_bn:
        fold_bn(model, keep)


def fold_bn(model: Classifier, keep: Collection[nn.Module] = ()) -> None:
    """Folds each pair where that is exact in eval mode. The outputs of the modules in `keep` stay what they were."""
    for conv, norm in _exact_pairs(model, keep):
        conv.__class__, norm.__class__ = FoldedConv, ABSORBED[type(norm)]
        conv.absorbed = (norm,)


def _exact_pairs(model: Classifier, keep: Collection[nn.Module]) -> list[tuple[Any, Any]]:
    """A pair is exact if each runs once and nothing else reads the convolution's output. Autograd's graph tells."""
    read: dict[nn.Module, list[Any]] = defaultdict(list)  # by module, a graph node for each call
    made: dict[nn.Module, list[Any]] = defaultdict(list)
    norms = [m for m in model.batch_norms() if type(m) in ABSORBED and m.affine and m.track_running_stats]
    convs = [m for m in model.modules() if type(m) is nn.Conv2d]
    hooks = [m.register_forward_pre_hook(lambda m, inputs: read[m].append(inputs[0].grad_fn)) for m in norms]
    for module in {*convs, *keep}:
        hooks.append(module.register_forward_hook(lambda m, _, out: made[m].append(getattr(out, "grad_fn", None))))
    was_training = model.training
    with torch.enable_grad():
        images = model.dummy_input().requires_grad_()  # a teacher's weights ask for no gradient
        readers = _count_readers(model.eval()(images).grad_fn)
    model.train(was_training)
    for hook in hooks:
        hook.remove()

    readers.update(node for module in keep for node in made[module])
    source = {made[conv][0]: conv for conv in convs if len(made[conv]) == 1 and readers[made[conv][0]] == 1}
    return [(source[read[norm][0]], norm) for norm in norms if len(read[norm]) == 1 and read[norm][0] in source]


def _count_readers(last: Any) -> Counter[Any]:
    readers: Counter[Any] = Counter()
    pending = [last]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None:
                readers[node] += 1
                if readers[node] == 1:
                    pending.append(node)
    return readers
