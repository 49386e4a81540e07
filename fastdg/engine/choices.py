"""Counts DCAug's choices by source domain, and by operation and magnitude."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg.augment.operations import OPERATIONS
from fastdg.augment.spaces import Range, search_space
from fastdg.augment.stages import Stage
from fastdg.config import Config
from fastdg.data.layouts.listing import ONE_DOMAIN

BINS = 6  # of equal width, from an operation's lowest magnitude to its highest


class Choices:
    """Views are sorted into bins while the device works, so that it does not stand idle once its choices are read."""

    def __init__(self, config: Config, domains: list[str], own_operations: list[str]) -> None:
        self.domains = domains if config.data.takes_every_source else [ONE_DOMAIN]  # or a row's place tells no domain
        self._operations = [*OPERATIONS, *own_operations]
        self._numbers = {op: number for number, op in enumerate(self._operations)}
        space = search_space(config.augment.space, config.data.image_size, own_operations)
        self._bounds = [space.get(op, Range()).bounds for op in self._operations]
        self.by_operation: dict[str, dict[str, Any]] = {}  # over the whole run
        self.unlogged: list[list[float]] = []  # for each step, each domain's share of wider views
        self._unread: list[tuple[Tensor, NDArray[np.int64]]] = []  # a step's choices [B] and bins [stages, B]

    def add(self, chose_wider: Tensor, policy: list[Stage]) -> None:
        self._unread.append((chose_wider, np.stack([self._bins(stage) for stage in policy])))

    def take_by_domain(self) -> dict[str, float]:
        """Since the last call."""
        self._read()
        rows, self.unlogged = self.unlogged, []
        return dict(zip(self.domains, np.mean(rows, axis=0).tolist(), strict=True)) if rows else {}

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {"by_operation": dict(sorted(self.by_operation.items())), "unlogged": self.unlogged}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_operation, self.unlogged = state["by_operation"], state["unlogged"]

    def _bins(self, stage: Stage) -> NDArray[np.int64]:
        """Numbered through all the operations."""
        numbers = np.array([self._numbers[op] for op in stage.ops], np.int64)
        low, high = np.array(self._bounds)[numbers].T
        within = BINS * (stage.magnitudes - low) / np.where(high > low, high - low, np.inf)
        bins: NDArray[np.int64] = BINS * numbers + within.astype(np.int64).clip(0, BINS - 1)
        return bins

    def _read(self) -> None:
        if not self._unread:
            return
        (choices, bins), self._unread = zip(*self._unread, strict=True), []
        chosen = torch.stack(choices).cpu().double().numpy()  # [steps, B]
        self.unlogged += chosen.reshape(len(chosen), len(self.domains), -1).mean(axis=2).tolist()
        places = np.stack(bins, axis=1)  # [stages, steps, B]
        for name, counted in (("drawn", places), ("kept", places[:, chosen == 1])):
            counts = np.bincount(counted.ravel(), minlength=len(self._operations) * BINS).reshape(-1, BINS)
            for number in np.flatnonzero(counts.any(axis=1)).tolist():
                totals = self._totals(number)[name]
                totals[:] = (totals + counts[number, : len(totals)]).tolist()

    def _totals(self, number: int) -> dict[str, Any]:
        low, high = self._bounds[number]
        bins = BINS if high > low else 1
        empty = {"range": [low, high], "drawn": [0] * bins, "kept": [0] * bins}
        return self.by_operation.setdefault(self._operations[number], empty)
