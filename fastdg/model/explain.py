"""Where in an image a model finds the evidence for a class: a layer's output times its gradient, over the channels.

For a convolutional network that pools its last layer, this is Grad-CAM (Selvaraju et al., ICCV 2017).
"""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from timm.layers.norm import LayerNorm, LayerNorm2d
from torch import Tensor, nn

from fastdg.common.errors import UserError, suggest
from fastdg.config.schema import as_shape
from fastdg.model.serving import stream_for
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.cutting import Layer, find_layer
from fastdg.run.model_file import SavedClassifier

log = logging.getLogger(__name__)

AT_ONCE = 8  # images
FEWEST_PLACES = 9  # a coarser map shows little


class HeatMap(NamedTuple):
    path: str
    image: Tensor  # uint8 [3, H, W], as the model saw it
    heat: Tensor  # [rows, columns], from 0 to 1
    label: str
    confidence: float


def explain(model: SavedClassifier, paths: list[str], label: str | None, layer_name: str | None) -> Iterator[HeatMap]:
    """Of `label`, or else of the class that the model finds likeliest."""
    try:
        from captum.attr import LayerGradientXActivation
    except ImportError:
        raise UserError('heat maps need Captum. Install it with `pip install "fastdg[explain]"`.') from None
    if label is not None and label not in model.classes:
        raise UserError(f"the model has no class '{label}'. {suggest(label, model.classes)}")
    layer = find_layer(model, layer_name, "--layer") if layer_name else _default_layer(model)
    grid = _grid(model, layer)
    log.info("the heat maps are of %s, which has %d × %d places", layer.name, *grid)

    def evidence(images: Tensor) -> Tensor:
        """What speaks for every class alike says nothing of one."""
        logits: Tensor = model(images)
        return logits if model.multilabel else logits - logits.mean(dim=1, keepdim=True)

    attribution = LayerGradientXActivation(evidence, layer.module)
    model.requires_grad_(False)
    for read, images in stream_for(model).readable(paths, AT_ONCE):
        logits = model(images)
        targets = logits.argmax(dim=1).tolist() if label is None else [model.classes.index(label)] * len(read)
        shares = model.task.probabilities(logits)
        with ExitStack() as hooks:
            for norm in model.modules():
                if type(norm) in (nn.LayerNorm, LayerNorm, LayerNorm2d):  # other kinds have other layouts
                    hooks.enter_context(norm.register_forward_hook(_with_constant_divisor))
            products = attribution.attribute((images / 255).requires_grad_(), target=targets).detach()
        places = products.sum(dim=layer.channel_dim).flatten(1)[:, -math.prod(grid) :]  # a class token comes first
        heat = places.relu() / places.amax(dim=1, keepdim=True).clamp(min=1e-12)
        for n, (path, target) in enumerate(zip(read, targets, strict=True)):
            yield HeatMap(
                path, images[n].cpu(), heat[n].view(grid).cpu(), model.classes[target], float(shares[n, target])
            )


def _with_constant_divisor(norm: nn.LayerNorm, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """The same values. But layer norm ignores scale, so its own gradient gives no credit to a patch that dominates."""
    dim = 1 if isinstance(norm, LayerNorm2d) else -1
    divisor = (inputs[0].var(dim=dim, correction=0, keepdim=True) + norm.eps).sqrt()
    bias = 0 if norm.bias is None else norm.bias.view(-1, 1, 1) if dim == 1 else norm.bias
    return (output - bias) * divisor / divisor.detach() + bias


def _default_layer(model: Classifier) -> Layer:
    if model.config.backbones > 1:
        example = f", such as {model.quarters[-1]}" if model.quarters else ""
        raise UserError(
            "this model has two backbones, called first and second, and a map shows only one of them. "
            f"Name a module with --layer{example}."
        )
    names = list(model.stages)
    # A ViT's last block reaches the head through its class token alone, so its input is the last map that counts.
    pools_patches = getattr(model.backbone, "global_pool", None) == "map"  # as SigLIP does, which has no such token
    if names and hasattr(model.backbone.get_submodule(names[-1]), "norm1") and not pools_patches:
        names[-1] += ".norm1"
    usable = []
    for name in reversed(names):
        with suppress(UserError):
            usable.append(find_layer(model, name))
            if usable[-1].pixels >= FEWEST_PLACES:
                return usable[-1]
    if not usable:
        raise UserError(f"fastdg does not know the stages of {model.config.name}. Name a module with --layer.")
    return usable[-1]


def _grid(model: Classifier, layer: Layer) -> tuple[int, int]:
    """The rows and columns of the layer's places. Tokens do not say, so the image's aspect has to."""
    if len(layer.sides) == 2:
        return layer.sides
    height, width = as_shape(model.image_size)
    places = layer.pixels - int(getattr(model.backbone, "num_prefix_tokens", 0))
    grids = [(rows, places // rows) for rows in range(1, places + 1) if places % rows == 0]
    best = min(grids, key=lambda grid: abs(math.log(grid[0] / grid[1] * width / height)), default=None)
    if not layer.sides or best is None or abs(math.log(best[0] / best[1] * width / height)) > math.log(2):
        raise UserError(f"the output of {layer.name} is not a map of the image. Name another module with --layer.")
    return best
