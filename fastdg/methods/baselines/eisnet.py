"""EISNet (Wang, Yu, Li, Fu and Heng, ECCV 2020): JiGen, and a triplet loss against a queue of a moving average's keys.

For each pair i < j of one class, δ = ‖qᵢ − kⱼ‖². A key n of another class is semi-hard if δ < ‖qᵢ − n‖² < δ + m.
The triplet loss is the mean of δ − ‖qᵢ − n‖² + m, over at most `negatives` such keys for each pair.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, below_one, between, one_of
from fastdg.methods.baselines.jigen import JiGen
from fastdg.methods.ema import averaged
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step

WIDTH = 128
EMPTY = -1  # as the class of a place in the queue
BEYOND_ALL = 5.0  # the squared distance of unit vectors is at most 4


class EISNet(JiGen):
    class Keys:
        weight: float = at_least(0, default=0.7)
        ordered: float = between(0, 1, default=0.9)
        permutations: int = between(1, 1000, default=30)
        gray: float = between(0, 1, default=0.1)
        classify: str = one_of("all", "ordered")
        triplet: float = at_least(0, default=0.5)
        margin: float = at_least(0, default=2.0)
        negatives: int = at_least(1, default=256)
        queue: int = between(1, 2**16, default=1024)
        decay: float = below_one(0.999)

    needs = Needs(one_label=True)
    keys: Tensor
    key_labels: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.embedding = nn.Linear(setup.features, WIDTH)
        self.key_encoder = setup.network(WIDTH).requires_grad_(False).eval()
        self.key_encoder.head.load_state_dict(self.embedding.state_dict())
        self.register_buffer("keys", torch.zeros(self.hparams.queue, WIDTH))
        self.register_buffer("key_labels", torch.full((self.hparams.queue,), EMPTY))

    def update(self, step: Step) -> Loss:
        features, terms = self.solve(step)
        q, k = F.normalize(self.embedding(features)), F.normalize(step.run(self.key_encoder, step.images))
        for queue, newest in ((self.keys, k), (self.key_labels, step.batch.labels)):
            queue.copy_(torch.cat([queue, newest])[-len(queue) :])
        terms["triplet"] = self.hparams.triplet * self.triplet_loss(q, k, step.batch.labels)
        step.descend(torch.stack([*terms.values()]).sum())

        with torch.no_grad():
            student = averaged(step.classifier) | dict(self.embedding.named_parameters(prefix="head"))
            average = averaged(self.key_encoder)
            torch._foreach_lerp_([*average.values()], [student[name] for name in average], 1 - self.hparams.decay)
        return terms

    def triplet_loss(self, q: Tensor, k: Tensor, labels: Tensor) -> Tensor:
        """The authors draw a pair's negatives at random. This is the mean over their draws, which has a fixed shape."""
        delta, to_keys = 2 - 2 * q @ k.T, 2 - 2 * q @ self.keys.T  # the squared distances of unit vectors
        is_pair, margin = (labels[:, None] == labels).triu(diagonal=1), float(self.hparams.margin)
        is_negative = (labels[:, None] != self.key_labels) & (self.key_labels != EMPTY)
        ascending = to_keys.where(is_negative, BEYOND_ALL + margin).sort(dim=1).values
        # A pair's semi-hard keys are a stretch of its row, so running sums give their mean.
        first, end = torch.searchsorted(ascending, delta, right=True), torch.searchsorted(ascending, delta + margin)
        sums, found = F.pad(ascending.cumsum(dim=1), (1, 0)), (end - first).clamp(min=0) * is_pair
        to_negative = (sums.gather(1, end) - sums.gather(1, first)) / found.clamp(min=1)
        drawn = found.clamp(max=self.hparams.negatives)
        return (drawn * (delta - to_negative + margin)).sum() / drawn.sum().clamp(min=1)
