"""Cuts a classifier in two at a named layer, so that the part below runs once and the part above can run twice."""

from dataclasses import dataclass

import torch
from timm.models import get_notrace_functions
from torch import Tensor, fx, nn

from fastdg.errors import UserError, first_line, suggest
from fastdg.models.classifier import Classifier


@dataclass(frozen=True)
class Layer:
    name: str  # in the backbone
    module: nn.Module
    channels: int
    channel_dim: int


def find_layer(model: Classifier, name: str) -> Layer:
    """`name` may be "auto", for the layer that the SFA paper calls penultimate."""
    modules = {name: module for name, module in model.backbone.named_modules() if name}
    if name == "auto":
        if model.sfa_layer not in modules:
            parts = ", ".join(name for name, _ in model.backbone.named_children())
            raise UserError(f"{model.config.name} has no default for sfa.layer. Name a module in one of: {parts}.")
        name = str(model.sfa_layer)
    if name not in modules:
        raise UserError(f"unknown sfa.layer '{name}' in {model.config.name}. {suggest(name, modules)}")

    outputs: list[object] = []
    was_training = model.training
    with modules[name].register_forward_hook(lambda _m, _inputs, output: outputs.append(output)), torch.no_grad():
        model.eval()(model.probe())
    model.train(was_training)
    if len(outputs) != 1:
        raise UserError(f"sfa.layer '{name}' runs {len(outputs)} times in a forward pass. Name one that runs once.")
    (z,) = outputs
    if not isinstance(z, Tensor) or z.ndim not in (2, 3, 4) or len(z) != 1:
        raise UserError(f"sfa.layer '{name}' does not give one feature map for each image. Name the block around it.")
    channel_dim = _channel_dim(z, str(getattr(model.backbone, "output_fmt", "")))
    return Layer(name, modules[name], z.shape[channel_dim], channel_dim)


def _channel_dim(z: Tensor, output_format: str) -> int:
    if z.ndim < 4:
        return z.ndim - 1  # features, or tokens
    if z.shape[1] == z.shape[2] == z.shape[3]:
        return 3 if output_format.endswith("NHWC") else 1
    return 3 if z.shape[1] == z.shape[2] else 1  # images are square, so the two equal sides are the pixels


class _PathTracer(fx.Tracer):
    """Opens only the modules that contain the layer. All the others run as they are."""

    def __init__(self, path: str) -> None:
        super().__init__(autowrap_functions=tuple(get_notrace_functions()))
        self.path = path

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not self.path.startswith(f"{name}.")


def cut(model: Classifier, layer: str) -> tuple[nn.Module, nn.Module]:
    """`below(images)` gives (z, *others) and `above(z, *others)` the pooled feature, with the model's own weights.

    The others are the values that go around the layer, such as a residual block's shortcut.
    """
    path = f"backbone.{layer}"
    try:
        *nodes, head, _ = list(_PathTracer(path).trace(model).nodes)
    except Exception as error:  # tracing runs the backbone's own code on stand-ins, and that may raise anything
        raise UserError(
            f"{model.config.name} cannot be cut at sfa.layer '{layer}' ({first_line(error)}). "
            "Name a module that is less deeply nested."
        ) from None
    z = next(node for node in nodes if node.op == "call_module" and node.target == path)
    early, late = nodes[: nodes.index(z) + 1], nodes[nodes.index(z) + 1 :]
    crossing = [z, *(node for node in early[:-1] if not set(node.users).isdisjoint(late))]

    below, above = fx.Graph(), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in early:
        copies[node] = below.node_copy(node, copies.__getitem__)
    below.output(tuple(copies[node] for node in crossing))

    inputs = [above.placeholder(f"crossing_{number}") for number in range(len(crossing))]
    copies = {node: above.call_function(_private, (value,)) for node, value in zip(crossing, inputs, strict=True)}
    for node in late:
        copies[node] = above.node_copy(node, copies.__getitem__)
    above.output(copies[head.all_input_nodes[0]])
    return fx.GraphModule(model, below), fx.GraphModule(model, above)


def _private(value: object) -> object:
    """An in-place activation above the cut must not change what the other pass reads."""
    return value.clone() if isinstance(value, Tensor) else value
