"""Cuts a classifier at named layers, so that their outputs can be changed and what lies above can run twice."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import permutations

from timm.models import get_notrace_functions
from torch import Tensor, fx, nn

from fastdg.common.errors import UserError, first_line, suggest
from fastdg.config.schema import as_shape
from fastdg.models.classifier import Classifier
from fastdg.models.tracing import calls_in

POOLED = ""

_classes: dict[object, type[fx.GraphModule]] = {}


@dataclass(frozen=True)
class Layer:
    name: str  # in the backbone
    module: nn.Module
    channels: int
    channel_dim: int
    sides: tuple[int, ...]  # of its map, or its number of tokens
    pixels: int  # or tokens


def find_layer(model: Classifier, name: str, key: str = "sfa.layer") -> Layer:
    """`name` may be "auto", for the layer that the SFA paper calls penultimate. `key` is for messages."""
    modules = {name: module for name, module in model.backbone.named_modules() if name}
    if name == "auto":
        name = default_layers(model, key)[-1]
    if name not in modules:
        raise UserError(f"unknown {key} '{name}' in {model.config.name}. {suggest(name, modules)}")

    outputs = [call.output for call in calls_in(model, model.dummy_input()).get(modules[name], ())]
    if len(outputs) != 1:
        raise UserError(f"{key} '{name}' runs {len(outputs)} times in a forward pass. Name one that runs once.")
    (z,) = outputs
    if not isinstance(z, Tensor) or z.ndim not in (2, 3, 4) or len(z) != 1:
        raise UserError(f"{key} '{name}' does not give one feature map for each image. Name the block around it.")
    channel_dim = _channel_dim(z, str(getattr(model.backbone, "output_fmt", "")), *as_shape(model.image_size))
    sides = tuple(side for dim, side in enumerate(z.shape) if dim not in (0, channel_dim))
    return Layer(name, modules[name], z.shape[channel_dim], channel_dim, sides, math.prod(sides))


def default_layers(model: Classifier, key: str) -> list[str]:
    if not (model.quarters and set(model.quarters) <= set(dict(model.backbone.named_modules()))):
        parts = ", ".join(name for name, _ in model.backbone.named_children())
        raise UserError(f"{model.config.name} has no default for {key}. Name a module in one of: {parts}.")
    return model.quarters


def is_inside(inner: str, outer: str) -> bool:
    return inner.startswith(f"{outer}.")


def _channel_dim(z: Tensor, output_format: str, height: int, width: int) -> int:
    if z.ndim < 4:
        return z.ndim - 1  # features, or tokens
    if height != width:  # the pixels are the two sides that have about the image's aspect
        first, last = (abs(math.log(z.shape[dim] / z.shape[dim + 1] * width / height)) for dim in (1, 2))
        return 3 if first + (0 if output_format.endswith("NHWC") else math.log(2)) <= last else 1
    if z.shape[1] == z.shape[2] == z.shape[3]:
        return 3 if output_format.endswith("NHWC") else 1
    return 3 if z.shape[1] == z.shape[2] else 1  # the two equal sides are the pixels


class _PathTracer(fx.Tracer):
    """Opens only the modules that contain a layer. All the others run as they are."""

    def __init__(self, paths: Collection[str]) -> None:
        super().__init__(autowrap_functions=tuple(get_notrace_functions()))
        self.paths = paths

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not any(is_inside(path, name) for path in self.paths)


def cut(model: Classifier, *layers: str) -> dict[str, nn.Module]:
    """The pieces in their order, each under the name of the layer that ends it, and with the model's own weights.

    The first takes images. Each gives (z, *others) for the next to take, and the last, POOLED, gives the pooled
    feature. The others are the values that go around the layer, such as a residual block's shortcut.
    """
    names = {f"backbone.{layer}": layer for layer in layers}
    for outer, inner in permutations(layers, 2):
        if is_inside(inner, outer):
            raise UserError(f"the layer '{inner}' is inside '{outer}'. Name layers that follow one another.")
    try:
        *nodes, head, _ = list(_PathTracer(names).trace(model).nodes)
    except Exception as error:  # tracing runs the backbone's own code on stand-ins, and that may raise anything
        raise UserError(
            f"{model.config.name} cannot be cut at {', '.join(layers)} ({first_line(error)}). "
            "Name a module that is less deeply nested."
        ) from None

    pieces: dict[str, nn.Module] = {}
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for number, node in enumerate(nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "call_module" and node.target in names:
            later = {*nodes[number + 1 :], head}
            crossing = [node, *(early for early in nodes[:number] if not later.isdisjoint(early.users))]
            graph.output(tuple(copies[value] for value in crossing))
            pieces[names[node.target]] = with_shared_code(fx.GraphModule(model, graph))
            graph = fx.Graph()
            inputs = {value: graph.placeholder(f"crossing_{place}") for place, value in enumerate(crossing)}
            copies = {value: graph.call_function(private, (given,)) for value, given in inputs.items()}
    graph.output(copies[head.all_input_nodes[0]])
    return pieces | {POOLED: with_shared_code(fx.GraphModule(model, graph))}


def with_shared_code(module: fx.GraphModule) -> fx.GraphModule:
    """Each traced module has a class of its own, which would be compiled anew. Its graph must not change after this."""
    key = module.code, *map(id, type(module).forward.__globals__.values())
    module.__class__ = _classes.setdefault(key, type(module))
    return module


def private(value: object) -> object:
    """An in-place activation above the cut must not change what the other pass reads."""
    return value.clone() if isinstance(value, Tensor) else value
