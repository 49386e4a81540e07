"""EISNet (Wang, Yu, Li, Fu and Heng, ECCV 2020): JiGen, and a triplet loss against a queue of a moving average's keys.

For each pair i < j of one class, δ = ‖qᵢ − kⱼ‖². A key n of another class is semi-hard if δ < ‖qᵢ − n‖² < δ + m.
The triplet loss is the mean of δ − ‖qᵢ − n‖² + m, over at most `negatives` such keys for each pair.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.methods.baselines.jigen import JiGen
from fastdg.methods.ema import averaged
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.update import Step

WIDTH = 128
EMPTY = -1  # as the class of a place in the queue
BEYOND_ALL = 5.0  # the squared distance of unit vectors is at most 4


class EISNet(JiGen):
    keys: Tensor
    key_labels: Tensor

    def __init__(
        self, setup: Setup, triplet: float, margin: float, negatives: int, queue: int, decay: float, **jigen: Any
    ) -> None:
        super().__init__(setup, **jigen)
        self.triplet, self.margin, self.negatives, self.decay = triplet, margin, negatives, decay
        self.embedding = nn.Linear(setup.features, WIDTH)
        self.key_encoder = setup.network(WIDTH).requires_grad_(False).eval()
        self.key_encoder.head.load_state_dict(self.embedding.state_dict())
        self.register_buffer("keys", torch.zeros(queue, WIDTH))
        self.register_buffer("key_labels", torch.full((queue,), EMPTY))

    def update(self, step: Step) -> Loss:
        features, terms = self.solve(step)
        q, k = F.normalize(self.embedding(features)), F.normalize(step.run(self.key_encoder, step.images))
        for queue, newest in ((self.keys, k), (self.key_labels, step.batch.labels)):
            queue.copy_(torch.cat([queue, newest])[-len(queue) :])
        terms["triplet"] = self.triplet * self.triplet_loss(q, k, step.batch.labels)
        step.descend(torch.stack([*terms.values()]).sum())

        with torch.no_grad():
            student = averaged(step.classifier) | dict(self.embedding.named_parameters(prefix="head"))
            average = averaged(self.key_encoder)
            torch._foreach_lerp_([*average.values()], [student[name] for name in average], 1 - self.decay)
        return terms

    def triplet_loss(self, q: Tensor, k: Tensor, labels: Tensor) -> Tensor:
        """The authors draw a pair's negatives at random. This is the mean over their draws, which has a fixed shape."""
        delta, to_keys = 2 - 2 * q @ k.T, 2 - 2 * q @ self.keys.T  # the squared distances of unit vectors
        is_pair = (labels[:, None] == labels).triu(diagonal=1)
        is_negative = (labels[:, None] != self.key_labels) & (self.key_labels != EMPTY)
        ascending = to_keys.where(is_negative, BEYOND_ALL + self.margin).sort(dim=1).values
        # A pair's semi-hard keys are a stretch of its row, so running sums give their mean.
        first, end = (
            torch.searchsorted(ascending, delta, right=True),
            torch.searchsorted(ascending, delta + self.margin),
        )
        sums, found = F.pad(ascending.cumsum(dim=1), (1, 0)), (end - first).clamp(min=0) * is_pair
        to_negative = (sums.gather(1, end) - sums.gather(1, first)) / found.clamp(min=1)
        drawn = found.clamp(max=self.negatives)
        return (drawn * (delta - to_negative + self.margin)).sum() / drawn.sum().clamp(min=1)
