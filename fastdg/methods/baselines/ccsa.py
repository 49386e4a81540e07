"""CCSA (Motiian et al., ICCV 2017): across domains, draw a class together and push others apart.

loss = (1 − α) · CE + α · the mean, over pairs from two sources at distance δ, of δ² within a class, else max(0, m − δ)²
"""

from torch import Tensor, nn

from fastdg.config.fields import Needs, at_least, between
from fastdg.methods.baselines.mmd import squared_distances
from fastdg.methods.objective import Loss, Objective, Samples

NEGATIVES = 3  # the authors' code keeps this many pairs of two classes for each pair of one class
EPSILON = 1e-8


class CCSA(Objective):
    class Keys:
        alpha: float = between(0, 1, default=0.25)
        margin: float = at_least(0, default=1.0)

    needs = Needs(domains=2, sampling="by_domain", one_label=True)

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        centred = features - features.mean(dim=0)
        squared = squared_distances(centred @ centred.T).clamp(min=EPSILON)
        is_pair, is_alike = batch.domains[:, None] < batch.domains, batch.labels[:, None] == batch.labels
        positive, negative = is_pair & is_alike, is_pair & ~is_alike
        # The authors drop the other negatives at random. Weighing them all gives the mean over those draws.
        kept = (NEGATIVES * positive.sum() / negative.sum().clamp(min=1)).clamp(max=1) * negative
        alpha, margin = self.hparams.alpha, self.hparams.margin
        total = (positive * squared + kept * (margin - squared.sqrt()).relu().square()).sum()
        alignment = total / (positive + kept).sum().clamp(min=1)
        return {"risk": (1 - alpha) * self.risk(features, head, batch), "alignment": alpha * alignment}
