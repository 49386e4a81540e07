"""Finds the operations that change an image's class, as a flip does to a left arrow, from its nearest neighbours.

A view that is only harder resembles no real image, so it misleads nobody, and its operation stays.
"""

from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.augment.descriptions import OF_SHAPE, describe
from fastdg.augment.spaces import Range
from fastdg.augment.stages import apply

FEWEST, MOST = 3, 16  # neighbours of an image
ASKED = 1 / 3  # of its class's size. With fewer, the frames of its own scene would be all its neighbours
VIEWS = 2  # of each image
RECOGNISED, OBVIOUS = 0.5, 0.9  # the share of a class's neighbours that are right
FALL, LOST = 0.15, 0.3  # in that share
SURE = 3.5  # standard errors
EXCHANGING = {"Flip": [0], "Rotate": [45, 90, 135]}  # magnitudes at which two classes may change places
ALWAYS_KEPT = ("Identity", "TranslateX", "TranslateY")  # their black bars can pass for a class, and harm none
OF_COLOUR = ("Gray", "Hue", "Color", "Solarize", "Invert", "AutoContrast", "Equalize")  # the last two go by channel

Neighbours = tuple[Tensor, Tensor]  # [descriptions, N, neighbours]: their likeness, and their rows


class Sample(NamedTuple):
    images: Tensor  # as `describe` takes them
    members: Tensor  # bool [N, classes]
    domain: Tensor  # [N]
    classes: list[str]


def class_changes(sample: Sample, pools: list[dict[str, Range]]) -> list[dict[str, list[str]]]:
    """Of each pool, the operations that change a class, with those classes. The ranges are for the sample's size."""
    vote = _Vote(sample)
    found = [{op: _changed(sample, vote, op, pool[op]) for op in pool if op not in ALWAYS_KEPT} for pool in pools]
    by_colour = vote.need_colour()
    for changed in found:
        by_colour |= changed.get("Hue", False)
    found = [{op: each | (by_colour & (op in OF_COLOUR)) for op, each in changed.items()} for changed in found]
    # One class alone is mostly a texture that lies one way in one domain. Only a flip costs little if that is wrong.
    return [
        {op: list(compress(sample.classes, each)) for op, each in changed.items() if each.sum() > (op != "Flip")}
        for changed in found
    ]


def _changed(sample: Sample, vote: "_Vote", op: str, span: Range) -> Tensor:
    rng, count = np.random.default_rng(0), len(sample.images)

    def views(magnitudes: list[float]) -> list[Tensor]:
        return describe(apply(sample.images, [op] * count, magnitudes))

    drawn = [[span.at(share, side < 0.5) for share, side in rng.random((count, 2))] for _ in range(VIEWS)]
    changed = vote.misled_by(list(map(views, drawn)))
    for magnitude in EXCHANGING.get(op, ()):
        if magnitude <= span.stop:
            changed |= vote.exchanged_by(views([magnitude] * count))
    return changed


class _Vote:
    """Each test gives a bool for each class. A class is safe while any one description still tells it."""

    def __init__(self, sample: Sample) -> None:
        self.members, self.sizes = sample.members.float(), sample.members.sum(dim=0).clamp(min=1)
        # What tells a class only within one domain is of no use on the next, so neighbours come from other domains.
        is_barred = sample.domain[:, None] == sample.domain
        is_barred &= self._of_its_class(~is_barred) >= FEWEST
        is_barred |= torch.eye(len(is_barred), dtype=torch.bool)
        self._barred, self._most = -4.0 * is_barred, min(MOST, len(is_barred) - 1)
        is_asked = torch.arange(self._most) < (ASKED * self._of_its_class(~is_barred)).clamp(min=FEWEST)
        self._weights = F.normalize(is_asked.float(), p=1)[:, :, None]
        self.plain = describe(sample.images)
        self.nearest = self._nearest(self.plain, self.plain)
        self.votes = self._votes(self.nearest[1])

    def misled_by(self, views: list[list[Tensor]]) -> Tensor:
        """Whether other classes' views come among a class's own plain images."""
        found = [self.nearest, *(self._nearest(self.plain, view) for view in views)]
        likeness, rows = (torch.cat(each, dim=2) for each in zip(*found, strict=True))
        return self._falls(self._votes(rows.gather(2, likeness.topk(self._most).indices)), RECOGNISED, FALL)

    def need_colour(self) -> Tensor:
        """Whether a class is obvious, and is not by its shape."""
        return self._falls(self.votes[:OF_SHAPE], OBVIOUS, LOST)

    def exchanged_by(self, views: list[Tensor]) -> Tensor:
        """Whether most views of one class pass for another, and the reverse. Noise would not do both."""
        before, after = self._by_class(self.votes), self._by_class(self._votes(self._nearest(views, self.plain)[1]))
        own = before.diagonal(dim1=1, dim2=2)
        both = torch.minimum(own[:, :, None], own[:, None])
        passes = (after > RECOGNISED) & (after > before + FALL) & (self.sizes > 2 * FEWEST)
        is_exchanged = passes & passes.mT & (both >= RECOGNISED) & (both > both.amax(dim=0) - FALL)
        return is_exchanged.any(dim=2).any(dim=0)

    def _falls(self, votes: Tensor, least_before: float, least_fall: float) -> Tensor:
        before, after = (self._of_best_description(each) for each in (self.votes, votes))
        fall = self._mean(before - after)
        error = (self._mean((before - after - fall).square()) / self.sizes).sqrt()
        was_right = (self._mean(before) >= least_before) & (self.sizes > 2 * FEWEST)
        return was_right & (fall >= (SURE * error).clamp(min=least_fall))

    def _of_best_description(self, votes: Tensor) -> Tensor:
        return votes.take_along_dim(self._mean(votes).argmax(dim=0)[None, None], dim=0)[0]

    def _nearest(self, queries: list[Tensor], others: list[Tensor]) -> Neighbours:
        found = [(one @ other.T + self._barred).topk(self._most) for one, other in zip(queries, others, strict=True)]
        return torch.stack([each.values for each in found]), torch.stack([each.indices for each in found])

    def _votes(self, rows: Tensor) -> Tensor:
        """[descriptions, N, classes]: the share of each image's neighbours that have each class."""
        return (self._weights.mT @ self.members[rows])[:, :, 0]

    def _mean(self, votes: Tensor) -> Tensor:
        """Of each class, over its own images."""
        return (votes * self.members).sum(dim=-2) / self.sizes

    def _by_class(self, votes: Tensor) -> Tensor:
        """[descriptions, the images' class, the class that is voted for]"""
        return (self.members / self.sizes).T @ votes

    def _of_its_class(self, is_counted: Tensor) -> Tensor:
        """[N, 1]: how many of each image's counted others have its class, or of several, the rarest."""
        return (is_counted.float() @ self.members).where(self.members > 0, torch.inf).amin(dim=1, keepdim=True)
