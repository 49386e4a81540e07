"""A classifier without gradients, as fast as the device runs it. It scores DCAug's views and evaluates."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdg.common.errors import first_line, is_out_of_memory
from fastdg.config.schema import as_shape
from fastdg.kernels.convolution import Convolution, can_fuse, prepare_convolution
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.fusing import fuse
from fastdg.runtime.checks import agree, spoil_free_memory
from fastdg.runtime.device import Runtime
from fastdg.runtime.ways import Problem, fastest

PIXELS_AT_ONCE = 8 * 224 * 224  # on a CPU, so that a layer's output is still in the cache for the next layer
TRIAL_IMAGES = 2  # A GPU and a compiler are tried at the real size, because that decides which kernels run
ROUNDING = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.2}  # of the features, between two ways of computing them


class Plain(nn.Module):
    """Images in, logits out, from the model's current weights. Those are not part of this module's state."""

    name = "plain"
    takes_chunks = False  # whether it splits a large batch by itself

    def __init__(self, model: Classifier, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self._run: Callable[[Tensor], Tensor] = runtime.compile(model.features, self.compiled_way)
        self._head: Callable[[Tensor], Tensor] = model.head.forward

    @property
    def compiled_way(self) -> str:
        return f"the compiled {self.name} network"

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return self._head(self.features(images))

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self._run(images)


class Fused(Plain):
    """Each convolution takes in its batch norm, its residual and its ReLU."""

    name = "fused"

    def __init__(self, model: Classifier, runtime: Runtime) -> None:
        super().__init__(model, runtime)
        network, self.fusions = fuse(model)
        self._network = network.forward
        self.chunk = max(1, PIXELS_AT_ONCE // math.prod(as_shape(model.image_size)))
        # A compiler cannot follow oneDNN's weights, and on a CPU it would have little left to fuse.
        self.takes_chunks = runtime.device.type == "cpu"
        self._run = self._in_chunks if self.takes_chunks else runtime.compile(self._at_once, self.compiled_way)

    def _at_once(self, images: Tensor) -> Tensor:
        features: Tensor = self._network(images, self._convolutions(len(images)))
        return features

    def _in_chunks(self, images: Tensor) -> Tensor:
        return self._through(images, self._convolutions(min(len(images), self.chunk)))

    def _through(self, images: Tensor, convolutions: Sequence[Callable[..., Any]]) -> Tensor:
        return torch.cat([self._network(chunk, convolutions) for chunk in images.split(self.chunk)])

    def _convolutions(self, batch_size: int) -> list[Convolution]:
        return [
            prepare_convolution(*fusion.weight_and_bias(), fusion.geometry(batch_size), fusion.relu, self.runtime.dtype)
            for fusion in self.fusions
        ]


def for_inference(model: Classifier, runtime: Runtime, batch_size: int, part: str | None = None) -> Plain:
    """Fused, if the model has anything to fuse and passes a trial. `model` is in eval mode.

    `part` names a network that runs in every step. A GPU times that one both ways, unless the run has chosen already.
    A CPU never does: fusing always wins there, and its runs must repeat bit for bit.
    """
    if not (has_fusions(model) and can_fuse(runtime.device, runtime.dtype)):
        return _plain(model, runtime, batch_size)
    fuse_it = partial(tried, Fused, model, runtime, batch_size, ROUNDING[runtime.precision])
    if part is None or runtime.device.type != "cuda":
        return fuse_it() or _plain(model, runtime, batch_size)
    if way := runtime.ways.taken.get(part):
        return (fuse_it() if way == Fused.name else None) or _plain(model, runtime, batch_size)

    plain, images = _plain(model, runtime, batch_size), model.trial_input(batch_size)
    networks = {network.name: network for network in (fuse_it(), plain) if network}
    own = fastest({name: partial(network.features, images) for name, network in networks.items()}, runtime.cuda_graphs)
    way = runtime.ways.taken[part] = runtime.ranks.from_first(lambda: own)
    return networks.get(way, plain)


def has_fusions(model: Classifier) -> bool:
    """Neither library fuses the activations of transformers, ConvNeXts and EfficientNets."""
    return all(any(isinstance(module, kind) for module in model.modules()) for kind in (nn.Conv2d, nn.ReLU))


def _plain(model: Classifier, runtime: Runtime, batch_size: int) -> Plain:
    network = Plain(model, runtime)
    if runtime.compiled:
        tried(Plain, model, runtime, batch_size, ROUNDING[runtime.precision], network.compiled_way)
    return network


def tried(
    kind: type[Plain], model: Classifier, runtime: Runtime, batch_size: int, tolerance: float, way: str | None = None
) -> Plain | None:
    """Builds `kind` and compares its features with the model's. If they differ, it gives up `way` and returns None."""
    is_eager_cpu = runtime.device.type == "cpu" and not (runtime.compiled and kind is Plain)
    images = model.trial_input(TRIAL_IMAGES if is_eager_cpu else batch_size)
    with torch.no_grad(), runtime.autocast():
        expected = model.features(images)  # a few logits could all be near zero by chance
    try:
        network = kind(model, runtime)
        network(images)  # the first call tunes, compiles or calibrates
        spoil_free_memory(runtime.device)  # without a residual, torch has cuDNN add 0 times the unwritten output
        if agree(network.features(images), expected, tolerance):
            for buffer in network.buffers():  # what it has measured on these images says nothing of the real ones
                buffer.zero_()
            return network
        problem = Problem("the features are not the model's own", wrong_values=True)
    except Exception as error:  # tracing, cuDNN and oneDNN share no error type
        if is_out_of_memory(error):
            raise
        problem = Problem(first_line(error))
    runtime.ways.give_up(way or f"{kind.name} layers in {model.config.name}", problem)
    return None
