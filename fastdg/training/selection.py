"""The model that a run keeps. Only source validation has a say in it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from fastdg.evaluation import Evaluation
from fastdg.models.classifier import Classifier
from fastdg.results.model_file import serialize_model


class Selection:
    def __init__(self, model: Classifier, pixels: str, origin: dict[str, Any]) -> None:
        """`model` follows the weights as they train. The other two go into its file."""
        self._model, self._pixels, self._origin = model, pixels, origin
        self.step = 0
        self.validation: Evaluation | None = None
        self.probe_accuracy: float | None = None  # step 0's, which only a run with a probe evaluates
        self.file = b""  # model.safetensors
        self.weights: dict[str, Tensor] = {}  # those that train, if some are frozen. A checkpoint then has no file

    @property
    def is_below_probe(self) -> bool:
        return self.validation is not None and self.validation.accuracy < (self.probe_accuracy or 0)

    def is_beaten_by(self, validation: Evaluation) -> bool:
        """Of trained steps that are equally good, the first stays. The probe gives way to one that is as good."""
        if self.validation is None:
            return True
        is_level_with_probe = self.step == 0 and validation.accuracy == self.validation.accuracy
        return validation.accuracy > self.validation.accuracy or is_level_with_probe

    def take(self, step: int, validation: Evaluation) -> bytes:
        """Selects the model as it is now, and returns its file."""
        self.step, self.validation = step, validation
        if self._model.frozen_tensors:
            self.weights = {name: value.to("cpu", copy=True) for name, value in self._model.moving_state().items()}
        self.file = serialize_model(self._model, step, self._pixels, self._origin)
        return self.file

    def state_dict(self) -> dict[str, Any] | None:
        if self.validation is None:
            return None
        return {"step": self.step, **asdict(self.validation), "probe_accuracy": self.probe_accuracy}

    def load_state_dict(self, state: dict[str, Any] | None, file: bytes, weights: Mapping[str, Tensor]) -> None:
        if not state:
            return
        self.step, self.probe_accuracy, self.weights = state["step"], state.get("probe_accuracy"), dict(weights)
        self.validation = Evaluation(state["by_domain"], state["loss"], state.get("by_class", {}))
        self.file = file or serialize_model(self._model.with_state(weights), self.step, self._pixels, self._origin)
