"""Ways to fit a trained model to unlabelled images. Each changes the model in place, and leaves it in eval mode."""

from collections.abc import Callable, Iterable

from torch import Tensor

Batches = Callable[[], Iterable[Tensor]]  # each call is one pass over the images, in a random order


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1)
