"""What one forward pass shows of a model, for any architecture: the order of its modules, and what feeds what."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdg.models.classifier import Classifier


class Call(NamedTuple):
    output: Any
    made: Any  # autograd's node for the output, before anything changed that in place
    read: Any  # and for the first input


def calls_in(model: Classifier, images: Tensor) -> dict[nn.Module, list[Call]]:
    """The modules that run, in the order in which they finish for the last time."""
    calls: dict[nn.Module, list[Call]] = {}

    def note(module: nn.Module, inputs: tuple[Any, ...], output: object) -> None:
        made, read = (getattr(value, "grad_fn", None) for value in (output, next(iter(inputs), None)))
        calls[module] = [*calls.pop(module, ()), Call(output, made, read)]

    with ExitStack() as hooks, model.in_eval_mode(), torch.enable_grad():
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        model(images)
    return calls


def nodes_behind(last: Any, seen: set[Any]) -> Iterator[Any]:
    """Walks back through autograd's graph, as far as the nodes that are already in `seen`."""
    pending = [last]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]
