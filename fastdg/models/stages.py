"""Where each weight and module of a backbone lies among its stages. One forward pass tells, for any architecture."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastdg.common.errors import UserError
from fastdg.models.classifier import Classifier


@dataclass(frozen=True)
class Stages:
    """A stage is all that runs after the end of the stage before it. Names are the backbone's."""

    ends: list[str]  # the module that ends each one
    of_weight: dict[str, int]  # the stage that first uses it. What follows the last stage has `len(ends)`
    order: list[str]  # the modules, in the order in which they finish for the last time
    trained: set[str]  # those whose output depends on a weight that trains

    def modules_through(self, end: str) -> list[str]:
        return self.order[: self.order.index(end) + 1]


def find_stages(model: Classifier, key: str) -> Stages:
    """It places only the weights that train. `key` is the setting that needs the stages, for messages."""
    if model.config.backbones > 1:
        raise UserError(f"{key} needs the stages of one backbone, and this model has model.backbones=2.")
    outputs: dict[str, Any] = {}
    names = {module: name for name, module in model.backbone.named_modules()}

    def note(module: nn.Module, _inputs: object, output: object) -> None:
        outputs.pop(names[module], None)
        outputs[names[module]] = getattr(output, "grad_fn", None)

    hooks = [module.register_forward_hook(note) for module in names]
    was_training = model.training
    with torch.enable_grad():
        model.eval().features(model.dummy_input())
    model.train(was_training)
    for hook in hooks:
        hook.remove()

    ends = [name for name in outputs if name in model.stages]
    if not ends or len(ends) < len(model.stages):
        raise UserError(f"{key} needs the blocks or stages of {model.config.name}, and timm does not name them.")
    seen: set[Any] = set()
    first_use = {weight: number for number, end in enumerate(ends) for weight in _weights_behind(outputs[end], seen)}
    of_weight = {name: first_use.get(weight, len(ends)) for name, weight in model.backbone.named_parameters()}
    return Stages(ends, of_weight, list(outputs), {name for name, node in outputs.items() if node})


def _weights_behind(last: Any, seen: set[Any]) -> Iterator[Tensor]:
    """Walks back through autograd's graph, as far as the nodes that are already in `seen`."""
    pending = [last]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        pending += [earlier for earlier, _ in node.next_functions]
