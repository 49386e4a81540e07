"""Runs the model that a run will save, as it is at that moment, on whole images."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fastdg.data.index import Ints
from fastdg.data.loading.cache import CachedLoader
from fastdg.data.loading.loader import Source
from fastdg.data.split import all_rows
from fastdg.engine.trainer import Trainer
from fastdg.evaluation import Evaluation, Evaluator
from fastdg.evaluation.calibration import SOURCE_VALIDATION, Calibration, calibrate
from fastdg.evaluation.criterion import Criterion
from fastdg.evaluation.features import Network, StoredFeatures, made_by
from fastdg.models.classifier import Classifier
from fastdg.models.inference import Plain, for_inference
from fastdg.models.transforms.cutting import POOLED
from fastdg.recipe.inputs import Inputs
from fastdg.recipe.loaders import Loaders


@dataclass
class _Head:
    """What is left of a model whose pooled features are at hand."""

    head: Network

    def __call__(self, pooled: Tensor) -> Tensor:
        return self.head(pooled)

    def features(self, pooled: Tensor) -> Tensor:
        return pooled


class Judge:
    """Of images that are evaluated again and again it keeps the pixels, or what a frozen part gives for them."""

    def __init__(self, inputs: Inputs, trainer: Trainer, loaders: Loaders) -> None:
        config, runtime, frozen, size = inputs.config, trainer.runtime, trainer.frozen, trainer.inference_batch
        self._inputs, self._trainer, self._decoder = inputs, trainer, loaders.evaluation
        self._once = self._of_images = Evaluator(
            inputs.index, inputs.split, loaders.evaluation, size, runtime, loaders.check_signals
        )
        if frozen:
            self._once = self._of_images.through(frozen)
        self._backbone: Network | None = frozen if frozen and frozen.cuts.end == POOLED else None
        if self._backbone:
            self._once = self._stored(self._of_images)
        cache_bytes = None if config.data.cache_gb is None else config.data.cache_gb * 1e9
        self._cached = replace(
            self._once,
            loader=CachedLoader(self._once.loader, cache_bytes, loaders.for_step),
            criterion=Criterion(config.train.select_by, config.train.full_weight_at),
        )
        self._model: Plain | _Head = self._for_inference(trainer.final_model)

    def of(self, model: Classifier) -> "Judge":
        """The same images, for other weights of this training."""
        judge = copy(self)
        judge._model = self._for_inference(model)
        return judge

    def before_training(self, model: Classifier) -> "Judge":
        """For a model whose backbone is as it began. Its features are kept on disk, for other runs too."""
        judge, trainer = self.with_head(model.head), self._trainer
        if not self._backbone:
            judge._backbone = for_inference(model, trainer.runtime, trainer.inference_batch).features
            judge._once = judge._stored(self._of_images)
            judge._cached = replace(judge._once, criterion=self._cached.criterion)
        return judge

    def with_head(self, head: Network) -> "Judge":
        """Of one that `before_training` gave."""
        judge = copy(self)
        judge._model = _Head(head)
        return judge

    def _for_inference(self, model: Classifier) -> Plain:
        trainer = self._trainer
        above = trainer.frozen.above(model) if trainer.frozen else model
        return for_inference(above, trainer.runtime, trainer.inference_batch)

    def validate(self, thresholds: Sequence[float] | None = None) -> Evaluation:
        return replace(self._cached, thresholds=thresholds)(self._model, self._inputs.split.validation)

    def measure(self, parts: Mapping[str, Ints], thresholds: Sequence[float] | None = None) -> Evaluation:
        return replace(self._once, thresholds=thresholds)(self._model, parts)

    def record_target(self) -> dict[str, Any]:
        """Leave-one-domain-out selection needs each held-out domain's accuracy at every evaluation."""
        target = self._inputs.split.target
        if not (target and self._inputs.config.train.record_target):
            return {}
        return {"target_by_domain": self._cached(self._model, target).by_domain}

    def calibrate(self) -> Calibration:
        rows = all_rows(self._inputs.split.validation)
        return calibrate(self._cached, self._model.features, self._trainer.final_model.head, rows, SOURCE_VALIDATION)

    def features(self, rows: Ints, width: int) -> tuple[Ints, Tensor]:
        """Of one that `before_training` gave: the rows that can be read, and their pooled features."""
        return self._once.features(rows, width)

    def features_of(self, loader: Source, drawn_by: object) -> Callable[[Ints, int], tuple[Ints, Tensor]]:
        """The same for the images of another loader. `drawn_by` is all that sets those apart."""
        return self._stored(replace(self._of_images, loader=loader), drawn_by).features

    def _stored(self, of_images: Evaluator, *more: object) -> Evaluator:
        assert self._backbone is not None
        trainer, config = self._trainer, self._inputs.config
        key = [*made_by(config.model, trainer.pretrained, self._decoder.name, trainer.runtime, config.data), *more]
        computing, width = of_images.through(self._backbone), trainer.final_model.head.in_features
        return replace(computing, loader=StoredFeatures(computing.loader, self._inputs.index, width, key))
