"""An ONNX graph in 8 bits, with as many layers left in floats as its accuracy needs.

A layer has three forms. It computes in 8 bits, or it computes in floats from weights that are stored in 8 bits, or it
stays as it is. The second is as small as the first, and spares the layer's input, which is what usually suffers.
"""

import logging
import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_static

Images = NDArray[np.uint8]  # [N, 3, H, W]

KINDS = ("Conv", "MatMul", "Gemm")
SMALLEST = 1024  # weights. A layer with fewer saves nothing
# The shares of the layers that compute in floats, and whose weights stay floats too. The last is the fp32 model.
LADDER = [(0, 0), (0.1, 0), (0.25, 0), (0.5, 0), (1, 0), (1, 0.2), (1, 0.4), (1, 0.6), (1, 0.8), (1, 0.9), (1, 1)]
RANKING_IMAGES = 8
TURNS, TIMED_CALLS, TIMED_SECONDS = 3, 5, 0.3


class Layer(NamedTuple):
    node: onnx.NodeProto
    weight: NDArray[np.float32]

    @property
    def rounded(self) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """Its weights in 8 bits, and a scale for each output channel."""
        is_transposed = self.node.op_type == "Conv" or any(a.name == "transB" and a.i for a in self.node.attribute)
        inputs = tuple(range(1, self.weight.ndim)) if is_transposed else 0
        scale = np.abs(self.weight).max(axis=inputs, keepdims=True).clip(min=1e-30) / np.float32(127)
        return (self.weight / scale).round().astype(np.int8), scale


class Quantized(NamedTuple):
    content: bytes
    layers: dict[str, int]  # how many have each form


def quantize(content: bytes, calibration: Images, is_good: Callable[[bytes], bool]) -> Quantized:
    """Bisects the ladder. Whatever it gives has passed `is_good`, or else is the fp32 model."""
    graph = onnx.load_from_string(content).graph
    weights = {tensor.name: tensor for tensor in graph.initializer if math.prod(tensor.dims) >= SMALLEST}
    nodes = [node for node in _behind_logits(graph) if node.op_type in KINDS and node.input[1] in weights]
    layers = [Layer(node, numpy_helper.to_array(weights[node.input[1]])) for node in nodes]
    by_inputs = _worst_inputs_first(content, layers, calibration[:RANKING_IMAGES])
    by_size = sorted(layers, key=lambda layer: layer.weight.size)  # a small layer averages out few rounding errors
    best, low, high = Quantized(content, {"int8": 0, "stored_in_int8": 0, "float": len(layers)}), 0, len(LADDER) - 1
    while low < high and layers:
        rung = (low + high - 1) // 2
        in_floats, untouched = (math.ceil(share * len(layers)) for share in LADDER[rung])
        computing, stored = by_inputs[in_floats:], by_size[untouched:] if untouched else by_inputs[:in_floats]
        if is_good(trial := _with_forms(content, computing, stored, calibration)):
            counts = {"int8": len(computing), "stored_in_int8": len(stored), "float": untouched}
            best, high = Quantized(trial, counts), rung
        else:
            low = rung + 1
    return best


def session_of(content: bytes) -> Any:
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def as_input(images: Images) -> dict[str, NDArray[np.float32]]:
    return {"images": np.divide(images, 255, dtype=np.float32)}


def latencies(first: bytes, second: bytes, image: Images) -> tuple[float, float]:
    """In seconds. They take turns, and each has its best median, since a machine's speed comes and goes."""
    turns = [[_latency(content, image) for content in (first, second)] for _ in range(TURNS)]
    return min(turn[0] for turn in turns), min(turn[1] for turn in turns)


def _latency(content: bytes, image: Images) -> float:
    session, seconds = session_of(content), list[float]()
    while len(seconds) < TIMED_CALLS or sum(seconds) < TIMED_SECONDS:
        began = time.perf_counter()
        session.run(None, as_input(image))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _behind_logits(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Nothing would check the others, such as novelty's."""
    needed, nodes = {"logits"}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _worst_inputs_first(content: bytes, layers: list[Layer], images: Images) -> list[Layer]:
    """All the channels of a tensor share 256 levels. So what counts is its range, against its usual deviation."""
    model = onnx.load_from_string(content)
    rounded = {
        layer.node.name: [layer.node.input[0], *layer.node.output[: layer.node.op_type == "Conv"]] for layer in layers
    }
    names = sorted({name for own in rounded.values() for name in own} - {"images"})
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names if name not in known)
    session, coarseness = session_of(model.SerializeToString()), dict.fromkeys([*names, "images"], 0.0)
    for image in images if names else ():
        for name, values in zip(names, session.run(names, as_input(image[None])), strict=True):
            coarseness[name] += np.ptp(values) / max(float(np.abs(values - np.median(values)).mean()), 1e-12)
    return sorted(layers, key=lambda layer: -max(coarseness[name] for name in rounded[layer.node.name]))


def _with_forms(content: bytes, computing: list[Layer], stored: list[Layer], calibration: Images) -> bytes:
    model = original = onnx.load_from_string(content)
    metadata = {entry.key: entry.value for entry in original.metadata_props}
    if computing:
        model = _computing_in_8_bits(original, computing, calibration)
    graph, by_weight = model.graph, {layer.node.input[1]: layer for layer in stored}
    nodes = list(graph.node)
    for tensor in [each for each in graph.initializer if each.name in by_weight]:
        # onnxruntime folds these two when it loads the file. A DequantizeLinear would run at every call.
        name, (levels, scale) = tensor.name, by_weight[tensor.name].rounded
        tensor.CopyFrom(numpy_helper.from_array(levels, f"{name}/levels"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}/scale"))
        cast = helper.make_node("Cast", [f"{name}/levels"], [f"{name}/floats"], to=onnx.TensorProto.FLOAT)
        nodes[:0] = cast, helper.make_node("Mul", [f"{name}/floats", f"{name}/scale"], [name])
    graph.ClearField("node")
    graph.node.extend(nodes)
    helper.set_model_props(model, metadata)  # onnxruntime adds its own, which are not JSON
    serialized: bytes = model.SerializeToString()
    return serialized


def _computing_in_8_bits(model: onnx.ModelProto, layers: list[Layer], calibration: Images) -> onnx.ModelProto:
    batches = (as_input(image[None]) for image in calibration)
    with TemporaryDirectory(prefix="fastdg-") as folder, ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        stack.callback(logging.root.removeHandler, silent := logging.NullHandler())
        logging.disable(logging.WARNING)  # it gives advice on the root logger
        logging.root.addHandler(silent)  # which would otherwise get a handler for good
        onnx.save(model, source := Path(folder, "fp32.onnx"))
        quantize_static(
            source,
            result := Path(folder, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=list(KINDS),
            nodes_to_quantize=[layer.node.name for layer in layers],
            per_channel=True,
            reduce_range=True,  # or an x86 CPU without VNNI would overflow, and give other answers than were measured
            activation_type=QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        )
        return onnx.load(result)
