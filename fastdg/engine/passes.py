"""The backbone's training passes: the clean one, and SFA's noisy one, which shares all that lies below its layer.

The backbone is cut wherever something changes a layer's output, and the pieces compile separately. So neither the end
of SFA's warm-up, an update of Σ nor a draw of MixStyle's compiles anything again.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.kernels.convolution import can_fuse
from fastdg.models.classifier import Classifier
from fastdg.models.inference import has_fusions
from fastdg.models.transforms.cutting import POOLED, Layer, cut, is_inside
from fastdg.models.transforms.fusing_compiled import FuseConvolutions
from fastdg.runtime.compiling import compiled_or
from fastdg.runtime.device import Runtime

log = logging.getLogger(__name__)

PASSES, PLAIN, FUSED = "training passes", "plain", "fused"  # the part's name in `Ways`, and its two compiled ways
COMPILED = {PLAIN: "the compiled training passes", FUSED: "the compiled training passes with fused convolutions"}
FUSING_DEVICES = ("cuda",)  # a CPU's passes are nearly all arithmetic

AtLayer = Callable[[Tensor], Tensor]
Pieces = Mapping[str, Callable[..., Any]]
Tapped = dict[str, Tensor]


class Places(NamedTuple):
    """Where training does something inside the backbone."""

    layers: Sequence[Layer] = ()  # the objective's
    sfa_layer: Layer | None = None
    taps: Sequence[Layer] = ()  # the add-ons'
    start: str | None = None  # the passes take this module's output, from a frozen part. With None, they take images

    @property
    def changed_layers(self) -> list[Layer]:
        return [layer for layer in (*self.layers, self.sfa_layer) if layer]

    @property
    def all_layers(self) -> list[Layer]:
        return [*self.changed_layers, *self.taps]


class Passes:
    """Without SFA, nothing lies below and the whole backbone lies above. `at_layer` changes the outputs of `layers`."""

    def __init__(
        self, model: Classifier, runtime: Runtime, places: Places, noisy_bn: bool = False, apart: Sequence[int] = ()
    ) -> None:
        """`noisy_bn` says whether the noisy pass updates batch norm's statistics.

        With `apart`, the rows pass in groups of those sizes, and so each group has its own batch statistics.
        """
        self.apart = list(apart)
        layers, sfa_layer, taps, start = places
        self.layers, self._taps = {layer.name: layer for layer in layers}, {tap.name for tap in taps}
        names = {layer.name for layer in places.all_layers} | ({start} if start else set())
        names |= _cuts_for_exchange(model, names, runtime)
        pieces = _pieces(model, names, start, runtime)
        order = list(pieces)
        split = order.index(sfa_layer.name) + 1 if sfa_layer else 0
        self._below = {name: pieces[name] for name in order[:split]}
        self._above = self._above_noisy = {name: pieces[name] for name in order[split:]}

        if sfa_layer and model.batch_norms() and not (model.config.freeze_bn or noisy_bn):
            untracked = model.alias()
            for norm in untracked.batch_norms():
                norm.track_running_stats = False
            pieces = _pieces(untracked, names, start, runtime)
            self._above_noisy = {name: pieces[name] for name in order[split:]}

    def below(self, inputs: Tensor, at_layer: AtLayer, tapped: Tapped | None = None) -> Sequence[Tensor]:
        """SFA's z, and then the values that go around its layer. The taps' outputs are put into `tapped`."""
        return self._through(self._below, [inputs], at_layer, tapped)

    def above(
        self, values: Sequence[Tensor], at_layer: AtLayer, tapped: Tapped | None = None, noisy: bool = False
    ) -> Tensor:
        """The pooled feature, from what `below` gave."""
        return self._through(self._above_noisy if noisy else self._above, values, at_layer, tapped)[0]

    def _through(
        self, pieces: Pieces, values: Sequence[Tensor], at_layer: AtLayer, tapped: Tapped | None
    ) -> Sequence[Tensor]:
        is_apart = sum(self.apart) == len(values[0])  # `hooks.loss` may bring other images than the batch
        for name, piece in pieces.items():
            given = _in_groups(piece, values, self.apart) if is_apart else piece(*values)
            values = [given] if name == POOLED else given
            if tapped is not None and name in self._taps:
                tapped[name] = values[0]
            if layer := self.layers.get(name):
                z = values[0].movedim(layer.channel_dim, 1)
                changed = at_layer(z.flatten(2)).to(z.dtype).unflatten(2, z.shape[2:])
                values = [changed.movedim(1, layer.channel_dim), *values[1:]]
        return values


def unchanged(z: Tensor) -> Tensor:
    return z


def _in_groups(piece: Callable[..., Any], values: Sequence[Any], sizes: list[int]) -> Any:
    """A value that goes around a cut may be the same for all rows, as a size or a position embedding is."""

    def has_rows(value: object, count: int) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (count,)

    groups = [value.split(sizes) if has_rows(value, sum(sizes)) else [value] * len(sizes) for value in values]
    outputs = [piece(*group) for group in zip(*groups, strict=True)]
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs)
    return [torch.cat(each) if all(map(has_rows, each, sizes)) else each[0] for each in zip(*outputs, strict=True)]


def _pieces(model: Classifier, names: set[str], start: str | None, runtime: Runtime) -> Pieces:
    """Those above `start`. It keeps a piece that does nothing, because a method may act on its output."""
    if start == POOLED:
        return {POOLED: lambda pooled: pooled}
    pieces: Pieces = cut(model, *sorted(names)) if names else {POOLED: model.features}
    order = list(pieces)
    given: Pieces = {start: lambda z: [z]} if start else {}
    above = order[order.index(start) + 1 :] if start else order
    return {**given, **{name: _compiled(pieces[name], model, runtime) for name in above}}


def has_two_ways(model: Classifier, runtime: Runtime) -> bool:
    """Live batch norm would stand between a convolution and its ReLU."""
    can = runtime.compiled and runtime.device.type in FUSING_DEVICES and can_fuse(runtime.device, runtime.dtype)
    return can and has_fusions(model) and not model.has_live_bn()


def _compiled(piece: Callable[..., Any], model: Classifier, runtime: Runtime) -> Callable[..., Any]:
    plain, ways = runtime.compile(piece, COMPILED[PLAIN]), runtime.ways
    if not has_two_ways(model, runtime):
        return plain
    fused = compiled_or(piece, plain, COMPILED[FUSED], ways, post_grad_custom_post_pass=FuseConvolutions())
    return lambda *values: (fused if ways.taken.get(PASSES) == FUSED else plain)(*values)


def _cuts_for_exchange(model: Classifier, taken: set[str], runtime: Runtime) -> set[str]:
    """A compiled piece gives all its gradients at once. In quarters, one's are summed while the next is worked out."""
    if runtime.ranks.count == 1 or not runtime.compiled:
        return set()
    cuts = {
        quarter
        for quarter in model.quarters
        if not any(is_inside(name, quarter) or is_inside(quarter, name) for name in taken)
    }
    try:
        cut(model, *taken | cuts)
    except UserError:
        log.info("%s cannot be cut, so its gradients are exchanged after the backward pass", model.config.name)
        return set()
    return cuts
