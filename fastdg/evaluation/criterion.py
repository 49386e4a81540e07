"""The figure of source validation by which a step is selected."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple


class Criterion(NamedTuple):
    """Both are the `train.` keys of those names."""

    select_by: str = "accuracy"
    full_weight_at: int = 1

    def weights(self, sizes: Sequence[int]) -> list[float]:
        """Each domain counts the same, except that one with few images counts in proportion to them."""
        return [min(1.0, size / self.full_weight_at) for size in sizes]

    def score(self, accuracies: list[float], weights: list[float], loss: float, pooled: Mapping[str, float]) -> float:
        """Higher is better."""
        mean = fmean(accuracies, weights)
        # A small domain is drawn towards the mean, or its luck would make it the worst.
        shares = [weight / max(weights) for weight in weights]
        worst = min(share * own + (1 - share) * mean for own, share in zip(accuracies, shares, strict=True))
        return {"accuracy": mean, "worst_domain": worst, "loss": -loss, **pooled}[self.select_by]
