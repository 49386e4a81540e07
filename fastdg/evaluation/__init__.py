"""Runs a model over whole images, with no augmentation, and keeps a few numbers for each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdg.common.errors import TrainingError
from fastdg.common.tracking import Advance, tracked
from fastdg.data.index import Index, Ints, Mask
from fastdg.data.loading.loader import Source
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.split import UNSEEN, Split, all_rows
from fastdg.data.wilds import WILDS
from fastdg.evaluation.criterion import Criterion
from fastdg.evaluation.features import FeatureLoader, Network
from fastdg.evaluation.metrics import Answers, pooled_figures
from fastdg.evaluation.wilds import breakdown, domains_of, wilds_figures
from fastdg.models.task import task_for
from fastdg.runtime.device import Runtime
from fastdg.runtime.transfer import upload


@dataclass(frozen=True)
class Evaluation:
    by_domain: dict[str, float]
    loss: float
    by_class: dict[str, dict[str, float]]  # by domain first
    figures: dict[str, float]  # those of all the images together, by their names in train.select_by
    score: float  # what selects a step. Higher is better
    breakdown: dict[str, Any] = field(default_factory=dict)  # of a set of WILDS's split, by its domains and regions

    @property
    def accuracy(self) -> float:
        """Each domain counts the same, whatever its size."""
        return fmean(self.by_domain.values())

    @property
    def headline(self) -> float:
        """With several labels, accuracy depends on thresholds, and the mean average precision does not."""
        return self.figures.get("mean_average_precision", self.accuracy)


@dataclass(frozen=True)
class Evaluator:
    index: Index
    split: Split
    loader: Source
    batch_size: int
    runtime: Runtime
    check_signals: Callable[[], None] = lambda: None
    criterion: Criterion = field(default_factory=Criterion)
    thresholds: Sequence[float] | None = None  # with several labels, the logit from which each class counts. Or else 0

    def __call__(self, model: Network, parts: Mapping[str, Ints]) -> Evaluation:
        """`model` is from `for_inference`. `parts` holds rows of the index, by domain."""
        return self.summary(self.answers(model, parts))

    @property
    def classes(self) -> list[str]:
        """The model's, and then those that only the data has."""
        return [*self.split.classes, *(self.index.classes[number] for number in self._unseen())]

    def through(self, network: Network) -> "Evaluator":
        """An evaluator whose loader gives what `network` makes of each batch."""
        size = self.batch_size if self.runtime.compiled else None
        return replace(self, loader=FeatureLoader(self.loader, network, size))

    def features(self, rows: Ints, width: int) -> tuple[Ints, Tensor]:
        """The rows that can be read, and the `width` features that the loader gives for each, on the device."""
        with tracked("features", len(self.runtime.ranks.shard(len(rows))), "images") as advance:
            is_read, found = self._for_each(rows, lambda features, _: features, width, advance)
        return rows[is_read], found.contiguous()

    def answers(self, model: Network, parts: Mapping[str, Ints], extras: int = 0) -> Answers:
        """`model` may give `extras` further numbers for each image, after its logits."""
        split, classes = self.split, len(self.split.classes)
        multilabel = split.members is not None

        def kept(outputs: Tensor, rows: Ints) -> Tensor:
            """With several labels, average precision needs every logit."""
            logits, more = outputs.split([classes, extras], dim=1)
            losses = task_for(multilabel).loss(logits, upload(split.labels_of(rows).clip(min=0), logits.device), "none")
            return torch.column_stack([losses, more, logits if multilabel else logits.argmax(dim=1)])

        rows = all_rows(parts)
        is_read, on_device = self.through(model)._for_each(rows, kept, 1 + extras + (classes if multilabel else 1))
        rows, found = rows[is_read], on_device.cpu().numpy()
        domain = np.repeat(range(len(parts)), [len(part) for part in parts.values()])[is_read]
        if lost := [name for number, name in enumerate(parts) if number not in domain]:
            raise TrainingError(f"none of the images to evaluate in '{lost[0]}' can be read any more.")

        said, logits, is_unseen = found[:, 1 + extras :], None, split.label[rows] == UNSEEN
        if split.members is not None:
            truth, predicted, logits = split.members[split.label[rows]], said >= np.array(self.thresholds or 0), said
        else:
            unseen = classes + np.searchsorted(self._unseen(), self.index.label[rows])
            truth, predicted = np.where(is_unseen, unseen, split.label[rows]), said[:, 0].astype(int)
        loss, more = np.where(is_unseen, 0, found[:, 0].astype(np.float64)), found[:, 1 : 1 + extras]
        return Answers(list(parts), len(self.classes), rows, domain, truth, predicted, loss, logits, more)

    def summary(self, answers: Answers) -> Evaluation:
        domains = answers.by_domain()
        by_domain = {name: float(own.right.mean()) for name, own in domains.items()}
        weights = self.criterion.weights([len(own) for own in domains.values()])
        loss = fmean([float(own.loss.mean()) for own in domains.values()], weights)
        figures, accuracies = self.figures(answers), list(by_domain.values())
        parts = breakdown(answers, self.index) if self.split.wilds else {}
        if parts and self.criterion.select_by == "worst_domain":
            accuracies = list(parts["by_domain"].values())
            weights = self.criterion.weights(np.unique(domains_of(answers, self.index), return_counts=True)[1].tolist())
        score = self.criterion.score(accuracies, weights, loss, figures)
        by_class = {name: self._recalls(own) for name, own in domains.items()}
        return Evaluation(by_domain, loss, by_class, figures, score, parts)

    def figures(self, answers: Answers) -> dict[str, float]:
        """Those of all the images together."""
        has_wilds_figures = self.index.layout in WILDS or self.criterion.select_by == "present_macro_f1"
        return pooled_figures(answers) | (wilds_figures(answers, self.index) if has_wilds_figures else {})

    @torch.no_grad()
    def _for_each(
        self, rows: Ints, measure: Callable[[Tensor, Ints], Tensor], width: int, advance: Advance = lambda _: None
    ) -> tuple[Mask, Tensor]:
        """Which rows can be read, and the `width` numbers that `measure` gives for each of those.

        Each rank takes its shard, and all get the whole.
        """
        shard = self.runtime.ranks.shard(len(rows))
        results = torch.zeros(len(shard), 1 + width, device=self.runtime.device)
        requests = evaluation_requests(self.index, rows[shard.rows], self.batch_size)
        for number, (request, inputs, failed) in enumerate(self.loader.load(requests)):
            self.check_signals()
            own = results[number * self.batch_size :][: len(inputs)]
            own[:, 0] = upload(~np.isin(np.arange(len(inputs)), failed), inputs.device)
            own[:, 1:] = measure(inputs, request.rows)
            advance(len(inputs))
        if math.ceil(len(shard) / self.batch_size) < math.ceil(len(rows) / (shard.ranks.count * self.batch_size)):
            self.check_signals()  # another rank has had one batch more, and all must check equally often
        results = shard.gather(results)
        is_read = results[:, 0].cpu().numpy() > 0
        return is_read, results[:, 1:] if is_read.all() else results[upload(is_read, results.device), 1:]

    def _unseen(self) -> Ints:
        return np.unique(self.index.label[self.split.label == UNSEEN])

    def _recalls(self, answers: Answers) -> dict[str, float]:
        """Under the names that the data itself has for its classes."""
        if answers.multilabel:
            names, counts = self.split.classes, answers.counts()
            images, right = counts.images, counts.right
        else:
            names, labels = self.index.classes, self.index.label[answers.rows]
            images, right = np.bincount(labels), np.bincount(labels, weights=answers.right).astype(int)
        return {names[number]: float(right[number] / images[number]) for number in np.flatnonzero(images)}
