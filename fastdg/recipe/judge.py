"""Runs the model that a run will save, as it is at that moment, on whole images."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastdg.data.index import Ints
from fastdg.data.loading.cache import CachedLoader
from fastdg.data.split import all_rows
from fastdg.engine.trainer import Trainer
from fastdg.evaluation import Evaluation, Evaluator
from fastdg.evaluation.calibration import SOURCE_VALIDATION, Calibration, calibrate
from fastdg.evaluation.criterion import Criterion
from fastdg.evaluation.features import Network, StoredFeatures
from fastdg.models.classifier import Classifier
from fastdg.models.inference import Plain, for_inference
from fastdg.models.transforms.cutting import POOLED
from fastdg.recipe.inputs import Inputs
from fastdg.recipe.loaders import Loaders


class Judge:
    """Of images that are evaluated again and again it keeps the pixels, or what a frozen part gives for them."""

    def __init__(self, inputs: Inputs, trainer: Trainer, loaders: Loaders) -> None:
        config, runtime, frozen, size = inputs.config, trainer.runtime, trainer.frozen, trainer.inference_batch
        self._inputs, self._trainer, self._decoder = inputs, trainer, loaders.evaluation
        self._once = self._of_images = Evaluator(
            inputs.index, inputs.split, loaders.evaluation, size, runtime, loaders.check_signals
        )
        if frozen:
            self._once = self._stored(frozen) if frozen.cuts.end == POOLED else self._of_images.through(frozen)
        cache_bytes = None if config.data.cache_gb is None else config.data.cache_gb * 1e9
        self._cached = replace(
            self._once,
            loader=CachedLoader(self._once.loader, cache_bytes, loaders.for_step),
            criterion=Criterion(config.train.select_by, config.train.full_weight_at),
        )
        self._model = self._for_inference(trainer.final_model)

    def of(self, model: Classifier) -> "Judge":
        """The same images, for other weights of this training."""
        judge = copy(self)
        judge._model = self._for_inference(model)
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

    def pooled_features(self, rows: Ints) -> tuple[Ints, Tensor]:
        """The rows that can be read, and their features. Call it only before the backbone has trained."""
        trainer, evaluator = self._trainer, self._once
        if not isinstance(evaluator.loader, StoredFeatures):
            whole = for_inference(trainer.final_model, trainer.runtime, trainer.inference_batch)
            evaluator = self._stored(whole.features)
        return evaluator.features(rows, trainer.final_model.head.in_features)

    def _stored(self, network: Network) -> Evaluator:
        trainer, model, data = self._trainer, self._inputs.config.model, self._inputs.config.data
        made_by: list[object] = [model.name, model.standardize, trainer.pretrained, self._decoder.name]
        made_by += [trainer.runtime.precision, trainer.runtime.device_name()]
        made_by += [data.image_size, data.fit, data.pixels, data.pixel_range]
        computing, width = self._of_images.through(network), trainer.final_model.head.in_features
        return replace(computing, loader=StoredFeatures(computing.loader, self._inputs.index, width, made_by))
