"""Accuracy on whole, resized images, with no augmentation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastdg.common.errors import TrainingError
from fastdg.data.index import Index, Ints
from fastdg.data.loading.loader import Source
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.split import UNSEEN, Split
from fastdg.runtime.device import Runtime
from fastdg.runtime.transfer import upload


@dataclass(frozen=True)
class Evaluation:
    by_domain: dict[str, float]
    loss: float
    by_class: dict[str, dict[str, float]]  # by domain first

    @property
    def accuracy(self) -> float:
        """Each domain counts the same, whatever its size."""
        return fmean(self.by_domain.values())


@dataclass(frozen=True)
class Evaluator:
    index: Index
    split: Split
    loader: Source
    batch_size: int
    runtime: Runtime
    check_signals: Callable[[], None] = lambda: None

    @torch.no_grad()
    def __call__(self, model: Callable[[Tensor], Tensor], parts: Mapping[str, Ints]) -> Evaluation:
        """`model` is from `for_inference`. `parts` holds rows of the index, by domain. Each rank takes its shard."""

        def right_and_loss(inputs: Tensor, rows: Ints) -> Tensor:
            labels = upload(self.split.label[rows], inputs.device)
            logits = at_one_size(model, self.batch_size, self.runtime)(inputs)
            losses = F.cross_entropy(logits, labels, ignore_index=UNSEEN, reduction="none")
            return torch.stack([(logits.argmax(dim=1) == labels).float(), losses], dim=1)

        scores = self.for_each(np.concatenate(list(parts.values())), right_and_loss, width=2)
        domains = scores.cpu().double().split([len(part) for part in parts.values()])
        by_domain, by_class, mean_losses = {}, {}, []
        for name, domain in zip(parts, domains, strict=True):
            readable = domain[domain[:, 0] > 0, 1:]
            if not len(readable):
                raise TrainingError(f"none of the images to evaluate in '{name}' can be read any more.")
            by_domain[name], mean_loss = readable.mean(dim=0).tolist()
            by_class[name] = self._by_class(parts[name], domain.numpy())
            mean_losses.append(mean_loss)
        return Evaluation(by_domain, fmean(mean_losses), by_class)

    def for_each(self, rows: Ints, measure: Callable[[Tensor, Ints], Tensor], width: int) -> Tensor:
        """For each of `rows`, 1 if its image could be read, and then the `width` numbers that `measure` gives."""
        shard = self.runtime.ranks.shard(len(rows))
        results = [torch.zeros(0, 1 + width, device=self.runtime.device)]
        requests = evaluation_requests(self.index, rows[shard.rows], self.batch_size)
        for request, inputs, failed in self.loader.load(requests):
            self.check_signals()
            read = upload(~np.isin(np.arange(len(inputs)), failed), inputs.device)
            results.append(torch.cat([read.float()[:, None], measure(inputs, request.rows)], dim=1))
        if len(results) - 1 < math.ceil(len(rows) / (shard.ranks.count * self.batch_size)):
            self.check_signals()  # another rank has had one batch more, and all must check equally often
        return shard.gather(torch.cat(results))

    def _by_class(self, rows: Ints, scores: NDArray[np.float64]) -> dict[str, float]:
        read = np.bincount(self.index.label[rows], weights=scores[:, 0])
        right = np.bincount(self.index.label[rows], weights=scores[:, 0] * scores[:, 1])
        return {self.index.classes[number]: float(right[number] / read[number]) for number in np.flatnonzero(read)}


def at_one_size(network: Callable[[Tensor], Tensor], size: int, runtime: Runtime) -> Callable[[Tensor], Tensor]:
    """Pads a short last batch, whose new shape would be compiled and tuned all over again."""

    def call(inputs: Tensor) -> Tensor:
        if not runtime.compiled or len(inputs) == size:
            return network(inputs)
        return network(F.pad(inputs, (0, 0) * (inputs.ndim - 1) + (0, size - len(inputs))))[: len(inputs)]

    return call
