"""The loss of a classifier, which every method shares."""

import torch.nn.functional as F
from torch import Tensor


def classification_loss(logits: Tensor, labels: Tensor, multilabel: bool, reduction: str = "mean") -> Tensor:
    """The cross-entropy. With several labels to an image, it is the sum of each class's binary cross-entropy."""
    if not multilabel:
        return F.cross_entropy(logits, labels, reduction=reduction)
    losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(dim=1)
    return losses.mean() if reduction == "mean" else losses
