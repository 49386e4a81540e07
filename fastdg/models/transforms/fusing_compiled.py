"""Rewrites a compiled forward pass, so that each convolution takes in its bias, its residual and its ReLU.

The backward pass needs only the convolution's inputs and the ReLU's output, so it stays as it is. Left alone, the
compiler reads and writes each convolution's output once more.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from fastdg.kernels.convolution import CHANNELS_LAST

aten = torch.ops.aten
BIAS = 2  # its place among a convolution's arguments


@dataclass(frozen=True)  # so that all are equal, and torch finds the code that it compiled with an earlier one
class FuseConvolutions(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for relu in graph.find_nodes(op="call_function", target=aten.relu.default):
            if found := _convolution_and_residual(relu):
                with graph.inserting_before(relu):
                    fused = _fused(graph, *found)
                relu.replace_all_uses_with(fused, propagate_meta=True)
        graph.eliminate_dead_code()

    def uuid(self) -> Any:
        """For the cache of compiled code."""
        return get_hash_for_files((__file__,))


def _convolution_and_residual(relu: fx.Node) -> tuple[fx.Node, fx.Node | None] | None:
    (before,) = relu.all_input_nodes
    if _is_fusable(before, relu):
        return before, None
    if before.target is not aten.add.Tensor or before.kwargs or len(before.users) > 1:
        return None
    terms = before.all_input_nodes
    if len(terms) != 2 or not all(_is_like(term, relu) for term in terms):
        return None
    return next(((conv, other) for conv, other in (terms, terms[::-1]) if _is_fusable(conv, relu)), None)


def _fused(graph: fx.Graph, conv: fx.Node, residual: fx.Node | None) -> fx.Node:
    x, weight, bias, stride, padding, dilation, *_ = conv.args
    if residual and _is_fusable(residual, conv):  # a shortcut's bias is added here, which saves a pass over it
        own: Any = bias
        bias = graph.call_function(aten.add.Tensor, (own, residual.args[BIAS]))
        bias.meta["val"] = own.meta["val"].clone()
        residual.update_arg(BIAS, None)
    arguments = x, weight, bias, residual, stride, padding, dilation
    return graph.call_function(torch.ops.fastdg.cudnn_convolution_relu.default, arguments)


def _is_fusable(node: fx.Node, result: fx.Node) -> bool:
    """Nothing else may read its output, and the backward pass counts as a reader."""
    if node.target is not aten.convolution.default or len(node.users) > 1 or not _is_like(node, result):
        return False
    *_, is_transposed, _, groups = node.args
    return bool(node.args[BIAS] is not None and not is_transposed and groups == 1)


def _is_like(node: fx.Node, other: fx.Node) -> bool:
    ours, theirs = node.meta["val"], other.meta["val"]
    is_alike = ours.ndim == 4 and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return bool(is_alike and ours.is_contiguous(memory_format=CHANNELS_LAST))
