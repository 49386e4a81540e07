"""Where each weight and module of a backbone lies among its stages."""

from dataclasses import dataclass
from typing import Any

from fastdg.common.errors import UserError
from fastdg.models.classifier import Classifier
from fastdg.models.tracing import calls_in, nodes_behind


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
    calls, names = calls_in(model, model.dummy_input()), {own: name for name, own in model.backbone.named_modules()}
    outputs = {names[module]: calls[module][-1].made for module in calls if module in names}
    ends = [name for name in outputs if name in model.stages]
    if not ends or len(ends) < len(model.stages):
        raise UserError(f"{key} needs the blocks or stages of {model.config.name}, and timm does not name them.")
    seen: set[Any] = set()
    nodes = {node: number for number, end in enumerate(ends) for node in nodes_behind(outputs[end], seen)}
    first_use = {node.variable: number for node, number in nodes.items() if hasattr(node, "variable")}
    of_weight = {name: first_use.get(weight, len(ends)) for name, weight in model.backbone.named_parameters()}
    return Stages(ends, of_weight, list(outputs), {name for name, node in outputs.items() if node})
