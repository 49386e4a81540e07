"""Accuracies over seeds, in percent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Score:
    by_seed: dict[int, float]
    wanted: int  # seeds. None are wanted where the cell does not apply

    @property
    def complete(self) -> bool:
        return len(self.by_seed) == self.wanted > 0

    @property
    def mean(self) -> float:
        return fmean(self.by_seed.values())

    @property
    def standard_error(self) -> float | None:
        return stdev(self.by_seed.values()) / math.sqrt(self.wanted) if self.wanted > 1 else None

    def interval(self) -> tuple[float, float] | None:
        """Student's, at 95%."""
        from scipy.special import stdtrit

        if (error := self.standard_error) is None:
            return None
        half = float(stdtrit(self.wanted - 1, 0.975)) * error
        return self.mean - half, self.mean + half

    def minus(self, other: "Score") -> "Score | None":
        """Paired by seed: one seed gives two methods the same split, batches and initial weights."""
        shared = {seed: value - other.by_seed[seed] for seed, value in self.by_seed.items() if seed in other.by_seed}
        return Score(shared, len(shared)) if self.complete and other.complete and shared else None


def average(scores: Sequence[Score]) -> Score:
    """Within each seed first, so that its error is the average's own."""
    scores = [score for score in scores if score.wanted] or scores
    seeds = set.intersection(*(set(score.by_seed) for score in scores))
    means = {seed: fmean(score.by_seed[seed] for score in scores) for seed in sorted(seeds)}
    return Score(means, max(score.wanted for score in scores))
