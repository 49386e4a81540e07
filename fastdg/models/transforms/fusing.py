"""Rewrites a classifier in eval mode, so that each convolution takes in its batch norm, its residual and its ReLU.

The rewritten network is called as `network(images, convolutions)`, and gives the pooled features. It holds no fused
weights of its own: whoever calls it works them out from the classifier's, in whichever precision, and they then serve
any number of calls.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import get_notrace_functions, get_notrace_modules
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp

from fastdg.kernels.convolution import Geometry
from fastdg.kernels.int8 import Quantized
from fastdg.kernels.pooling import max_pool
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.cutting import private, with_shared_code
from fastdg.models.transforms.folding import AbsorbedNorm, AbsorbedNormAct, FoldedConv, fold_bn

OPENED = (nn.Identity, nn.ReLU, nn.MaxPool2d, nn.Sequential, AbsorbedNorm, AbsorbedNormAct)


@dataclass
class Fusion:
    """One fused call: a convolution, with the batch norm, residual and ReLU that follow it."""

    conv: nn.Conv2d
    input_shape: list[int]  # of one image
    relu: bool
    bias_also_of: "Fusion | None" = None  # a shortcut's bias is added here, which saves a pass over the shortcut
    gives_bias_away: bool = False
    feeds_only_fusions: bool = False  # so its output may stay in int8

    def weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        weight = self.conv.folded_weight() if isinstance(self.conv, FoldedConv) else self.conv.weight
        if self.gives_bias_away:
            return weight, None
        biases = [_bias(fusion.conv) for fusion in (self, self.bias_also_of) if fusion]
        return weight, torch.stack(biases).sum(dim=0)

    def geometry(self, batch_size: int) -> Geometry:
        conv = self.conv
        padding = [int(side) for side in conv.padding]
        return Geometry(list(conv.stride), padding, list(conv.dilation), [batch_size, *self.input_shape])


def _bias(conv: nn.Conv2d) -> Tensor:
    if isinstance(conv, FoldedConv):
        return conv.folded_bias()
    return conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias


class _Tracer(fx.Tracer):
    """Opens only what stands between a convolution and its ReLU. All other modules run as they are."""

    traced_func_name = "features"

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if _has_hooks(module) or isinstance(module, nn.Conv2d) or type(module) in get_notrace_modules():
            return True
        return not (isinstance(module, OPENED) or any(isinstance(inner, nn.Conv2d) for inner in module.modules()))


def fuse(model: Classifier) -> tuple[fx.GraphModule, list[Fusion]]:
    """The network follows the model's weights as they train. Tracing runs the backbone's code, and may raise."""
    model = model.alias().eval()
    fold_bn(model)
    tracer = _Tracer(autowrap_functions=(*get_notrace_functions(), private))
    network = fx.GraphModule(model, tracer.trace(model))
    with torch.no_grad():
        ShapeProp(network).propagate(model.dummy_input())
    graph = network.graph
    with graph.inserting_after(next(iter(graph.nodes))):
        convolutions = graph.placeholder("convolutions")

    fusions: dict[fx.Node, Fusion] = {}
    for node in [node for node in graph.nodes if _is_fusable(_module(network, node))]:
        chain, residual, relu = _chain_from(node)
        with graph.inserting_after(chain[-1]):
            fused = graph.call_function(convolve, (convolutions, len(fusions), node.args[0], residual))
        fused.meta = chain[-1].meta
        fusions[fused] = Fusion(_module(network, node), _shape(node.args[0])[1:], relu)
        chain[-1].replace_all_uses_with(fused)
        for link in reversed(chain):
            graph.erase_node(link)

    _connect(network, fusions)
    network.recompile()
    return with_shared_code(network), list(fusions.values())


def convolve(convolutions: Sequence[Callable[..., Any]], number: int, x: Any, residual: Any) -> Any:
    return convolutions[number](x, residual)


def pool(x: Tensor | Quantized, *sizes: int) -> Tensor | Quantized:
    """The largest value has the largest code, so int8 passes through."""
    return x._replace(codes=max_pool(x.codes, *sizes)) if isinstance(x, Quantized) else max_pool(x, *sizes)


def copy(x: Tensor | Quantized) -> Tensor | Quantized:
    return x._replace(codes=x.codes.clone()) if isinstance(x, Quantized) else x.clone()


def _chain_from(conv: fx.Node) -> tuple[list[fx.Node], fx.Node | None, bool]:
    """The nodes that one call replaces, the residual that it adds, and whether it ends in a ReLU."""
    chain, residual = [conv], None
    if add := _only_reader(conv, operator.add):
        other = add.args[1] if add.args[0] is conv else add.args[0]
        if isinstance(other, fx.Node) and other is not conv and _shape(other) == _shape(conv):
            chain, residual = [conv, add], other
    relu = _only_reader(chain[-1], F.relu)
    return [*chain, relu] if relu else chain, residual, relu is not None


def _connect(network: fx.GraphModule, fusions: dict[fx.Node, Fusion]) -> None:
    """Settles what depends on a fusion's neighbours."""
    graph = network.graph
    pools = {node for node in graph.nodes if _is_plain_max_pool(node)}

    def feeds_only_fusions(node: fx.Node) -> bool:
        return all(reader in fusions or (reader in pools and feeds_only_fusions(reader)) for reader in node.users)

    for node, fusion in fusions.items():
        fusion.feeds_only_fusions = feeds_only_fusions(node)

    place = {node: number for number, node in enumerate(graph.nodes)}
    shared = []
    for node, fusion in fusions.items():
        *_, x, residual = node.args
        if not isinstance(residual, fx.Node):
            continue
        read_only_before = all(reader in fusions and place[reader] <= place[node] for reader in residual.users)
        if residual is x or not (read_only_before and (residual in fusions or residual in pools)):
            shared.append((node, residual))
            continue
        shortcut = fusions.get(residual)
        if shortcut and len(residual.users) == 1 and not (shortcut.relu or residual.args[3]):
            fusion.bias_also_of = shortcut
            shortcut.gives_bias_away = True

    for node, residual in shared:  # a convolution may overwrite its residual
        with graph.inserting_before(node):
            node.update_arg(3, graph.call_function(copy, (residual,)))
    for node in pools:
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(pool, (node.args[0], *_pool_sizes(node))))
        graph.erase_node(node)


def _only_reader(node: fx.Node, function: Callable[..., Any]) -> fx.Node | None:
    readers = list(node.users)
    return readers[0] if len(readers) == 1 and readers[0].target is function else None


def _module(network: fx.GraphModule, node: fx.Node) -> Any:
    return network.get_submodule(str(node.target)) if node.op == "call_module" else None


def _shape(node: Any) -> list[int]:
    return list(getattr(node.meta.get("tensor_meta"), "shape", ()))


def _is_fusable(module: Any) -> bool:
    if type(module) not in (nn.Conv2d, FoldedConv) or _has_hooks(module):
        return False
    return module.groups == 1 and module.padding_mode == "zeros" and not isinstance(module.padding, str)


def _is_plain_max_pool(node: fx.Node) -> bool:
    if node.target is not F.max_pool2d or node.kwargs.get("ceil_mode") is not False or node.kwargs.get("dilation") != 1:
        return False
    return len(node.args) == 2 and all(isinstance(size, int) for size in _pool_sizes(node))


def _pool_sizes(node: fx.Node) -> tuple[Any, Any, Any]:
    return node.args[1], node.kwargs.get("stride"), node.kwargs.get("padding")


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
