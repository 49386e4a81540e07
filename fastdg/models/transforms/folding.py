"""Folds frozen batch norm into the convolution before it, which saves a pass over every activation.

    BN(conv(x; w)) = conv(x; w · s) + (shift − mean · s),    s = scale / √(variance + ε)

The folded weight is worked out in each forward pass, so BN's scale and shift still get their gradients. Modules
change class in place, and every parameter keeps its name.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn

from fastdg.kernels.weight_gradient import convolve, product_is_faster
from fastdg.models.classifier import Classifier
from fastdg.models.tracing import Call, calls_in, nodes_behind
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
    calls = calls_in(model, model.dummy_input().requires_grad_())  # a teacher's weights ask for no gradient
    nodes = nodes_behind(calls[model][0].made, set())
    readers = Counter(earlier for node in nodes for earlier, _ in node.next_functions if earlier)
    readers.update(call.made for module in keep for call in calls.get(module, ()))
    once: dict[Any, Call] = {module: own[0] for module, own in calls.items() if len(own) == 1}
    convs = {call.made: conv for conv, call in once.items() if type(conv) is nn.Conv2d and readers[call.made] == 1}
    norms = [norm for norm in once if type(norm) in ABSORBED and norm.affine and norm.track_running_stats]
    return [(convs[once[norm].read], norm) for norm in norms if once[norm].read in convs]
