"""JiGen (Carlucci, D'Innocente, Bucci, Caputo and Tommasi, CVPR 2019): learn to solve jigsaw puzzles beside the class.

loss = CE(class head, y) + weight · CE(puzzle head, p),       p = 0 for tiles in their own order
"""

from functools import cache
from itertools import permutations as all_orders

import numpy as np
import torch
import torch.nn.functional as F
from kornia.color import rgb_to_grayscale
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastdg.config.fields import at_least, between, one_of
from fastdg.methods.algorithm import Algorithm
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step

GRID = 3


class JiGen(Algorithm):
    class Keys:
        weight: float = at_least(0, default=0.7)
        ordered: float = between(0, 1, default=0.9)
        permutations: int = between(1, 1000, default=30)
        gray: float = between(0, 1, default=0.1)
        classify: str = one_of("all", "ordered")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.orders = distant_orders(self.hparams.permutations)
        self.puzzle_head = nn.Linear(setup.features, len(self.orders))

    def update(self, step: Step) -> Loss:
        _, terms = self.solve(step)
        step.descend(torch.stack([*terms.values()]).sum())
        return terms

    def solve(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """The puzzles' features, and the two terms of the loss."""
        batch, puzzles = step.batch, step.batch.drawn["puzzles"]
        features, sfa = step.features_and_sfa(jigsaw(step.images, batch.drawn["orders"], batch.drawn["is_gray"]))
        losses = batch.task.loss(step.head(features), batch.labels, "none")
        counts = puzzles == 0 if self.hparams.classify == "ordered" else torch.ones_like(puzzles)
        risk = (losses * counts).sum() / counts.sum().clamp(min=1) + sfa
        puzzle = self.hparams.weight * F.cross_entropy(self.puzzle_head(features), puzzles)
        return features, {"risk": risk, "puzzle": puzzle}

    def draw_step(self, rng: np.random.Generator) -> dict[str, ArrayLike]:
        count = self.setup.domains * self.setup.per_domain
        puzzles = np.where(rng.random(count) < self.hparams.ordered, 0, rng.integers(len(self.orders), size=count))
        is_gray = rng.random((count, GRID**2)) < self.hparams.gray
        return {"puzzles": puzzles, "orders": self.orders[puzzles], "is_gray": is_gray}


def jigsaw(images: Tensor, orders: Tensor, is_gray: Tensor) -> Tensor:
    """Place k of an image gets its tile `orders[k]`. What is left over at the borders stays where it is."""
    count, _, height, width = images.shape
    rows, columns = (slice(side % GRID // 2, side % GRID // 2 + side // GRID * GRID) for side in (height, width))
    grid = images[:, :, rows, columns].reshape(count, 3, GRID, height // GRID, GRID, width // GRID)
    tiles = grid.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)  # [N, 9, 3, h, w]
    gray = rgb_to_grayscale(tiles)
    tiles = torch.where(is_gray[:, :, None, None, None], gray, tiles).take_along_dim(orders[:, :, None, None, None], 1)
    puzzles = images.clone()
    puzzles[:, :, rows, columns] = tiles.unflatten(1, (GRID, GRID)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return puzzles


@cache
def distant_orders(count: int) -> np.ndarray:
    """The tiles' own order, and then `count` more. Each is as far from the earlier ones as can be, by Hamming."""
    candidates = np.array(list(all_orders(range(GRID**2))), dtype=np.int8)
    places = candidates[[0, *1 + np.random.default_rng(0).permutation(len(candidates) - 1)]].T.copy()  # to break ties
    chosen, nearest = [0], np.full(len(candidates), GRID**2, dtype=np.int8)
    for _ in range(count):
        nearest = np.minimum(nearest, (places != places[:, chosen[-1], None]).sum(axis=0, dtype=np.int8))
        chosen.append(int(nearest.argmax()))
    return places[:, chosen].T.astype(np.int64)
