"""What logits mean, which depends on whether an image has one class or any number of them."""

import torch.nn.functional as F
from torch import Tensor


class Task:
    """Each image has one class. Its labels are the classes [B], or probabilities [B, C] that add up to 1."""

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        return F.cross_entropy(logits, labels, reduction=reduction)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def decide(self, logits: Tensor) -> Tensor:
        """The answers, in the form of labels."""
        return logits.argmax(dim=1)

    def confidence(self, logits: Tensor) -> Tensor:
        """The probability of each answer."""
        return logits.softmax(dim=1).amax(dim=1)

    def counts(self, logits: Tensor) -> Tensor:
        """How often each class is given."""
        return logits.argmax(dim=1).bincount(minlength=logits.shape[1])


class SeveralLabels(Task):
    """Each class is a question of its own. The labels are [B, C], and 1 for each class that an image has."""

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(dim=1)
        return losses.mean() if reduction == "mean" else losses

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, logits: Tensor) -> Tensor:
        return (logits >= 0).float()

    def confidence(self, logits: Tensor) -> Tensor:
        return logits.abs().sigmoid()

    def counts(self, logits: Tensor) -> Tensor:
        return (logits >= 0).sum(dim=0)


def task_for(multilabel: bool) -> Task:
    return SeveralLabels() if multilabel else Task()
