"""The default way to adapt, which does not take a folder's mix of classes for a trait of its domain.

T3A gives a class that the folder lacks a prototype made of other classes' images. AdaBN subtracts the folder's classes
along with its style, in the deep layers. So here only the first layers get new statistics, the head's biases move only
by what the folder's classes do not explain, and prototypes are used only if every class is well represented.
docs/results.md says how the constants were chosen.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.methods.adaptation import entropy
from fastdg.models.task import Task

FIRST_LAYERS = 0.25  # of those with batch norm
OF_THE_SHIFT = 0.5  # that is removed. The rest may be a mix of classes that the model misjudges
RAREST_SHARE = 0.25  # of the evidence that the classes have on average
IMAGES_PER_CLASS = 10
OF_THE_HEAD = 0.7  # that the prototypes take over


@torch.no_grad()
def remove_shift(head: nn.Linear, z: Tensor, mean_logits: Tensor, temperature: float) -> None:
    """The shift is how far an image's logits lie, on average, from those that its class had on the sources.

    `z` is what `head` takes. `mean_logits` has a row for each class, which is NaN if the sources had no image of it.
    """
    logits, is_known = head(z), mean_logits.isfinite().all(dim=1)
    shares = (logits / temperature).softmax(dim=1)[:, is_known]
    shift = (shares.sum(dim=1) @ logits - shares.sum(dim=0) @ mean_logits[is_known]) / len(z)
    head.bias.sub_(OF_THE_SHIFT * shift)


@torch.no_grad()
def shows_every_class(head: nn.Linear, z: Tensor, temperature: float) -> bool:
    """An absent class is still predicted now and then, but with little confidence, so that counts for little."""
    confidence, labels = (head(z) / temperature).softmax(dim=1).max(dim=1)
    evidence = labels.cpu().bincount(confidence.square().cpu(), head.out_features)
    return len(z) >= IMAGES_PER_CLASS * head.out_features and bool(evidence.min() >= RAREST_SHARE * evidence.mean())


@torch.no_grad()
def blend_in_prototypes(head: nn.Linear, z: Tensor, most_supports: int) -> None:
    """Towards a head like T3A's, on centred features and with logits that spread as widely."""
    logits, centre = head(z), z.mean(dim=0)
    units, labels, doubt = F.normalize(z - centre, dim=1), logits.argmax(dim=1), entropy(logits)
    surest = (units[labels == c][doubt[labels == c].argsort(stable=True)] for c in range(head.out_features))
    rows = F.normalize(torch.stack([own[:most_supports].sum(dim=0) for own in surest]), dim=1)
    rows -= rows.mean(dim=0)
    rows *= (logits - logits.mean(dim=1, keepdim=True)).std() / F.linear(z - centre, rows).std()
    head.weight.lerp_(rows, OF_THE_HEAD)
    head.bias.lerp_(-rows @ centre, OF_THE_HEAD)


@torch.no_grad()
def limit_confidence(head: nn.Linear, logits: Tensor, most: float, task: Task) -> None:
    """Scales the head down, which changes no label. Images without labels are no evidence for being surer."""
    from scipy.optimize import brentq

    def excess(scale: float) -> float:
        return float(task.confidence(scale * logits.double()).mean()) - most

    if excess(0) < 0 < excess(1):
        scale = brentq(excess, 0, 1)
        head.weight.mul_(scale)
        head.bias.mul_(scale)
