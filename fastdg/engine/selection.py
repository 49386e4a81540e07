"""The model that a run keeps. Only source validation has a say in it."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from torch import Tensor

from fastdg.evaluation import Evaluation
from fastdg.evaluation.calibration import Calibration
from fastdg.models.classifier import Classifier
from fastdg.run.model_file import serialize_model


class Selection:
    def __init__(self, model: Classifier, pixels: str, origin: dict[str, Any]) -> None:
        """`model` follows the weights as they train. The other two go into its file."""
        self._model, self._pixels, self._origin = model, pixels, origin
        self.step = 0
        self.validation: Evaluation | None = None
        self.probe_accuracy: float | None = None  # step 0's, if the run has a probe
        self.start_score: float | None = None  # step 0's, if it has a probe or model.init
        self.file = b""  # model.safetensors
        self.weights: dict[str, Tensor] = {}  # those that train, if some are frozen. A checkpoint then has no file

    @property
    def is_below_start(self) -> bool:
        return self.validation is not None and self.start_score is not None and self.validation.score < self.start_score

    def is_beaten_by(self, validation: Evaluation) -> bool:
        """Of trained steps that are equally good, the first stays. Step 0 gives way to one that is as good."""
        if self.validation is None:
            return True
        is_level_with_start = self.step == 0 and validation.score == self.validation.score
        return validation.score > self.validation.score or is_level_with_start

    def take(self, step: int, validation: Evaluation) -> bytes:
        """Selects the model as it is now, and returns its file."""
        self.step, self.validation = step, validation
        if self._model.frozen_tensors:
            self.weights = {name: value.to("cpu", copy=True) for name, value in self._model.moving_state().items()}
        self.file = serialize_model(self._model, step, self._pixels, self._origin)
        return self.file

    def with_calibration(self, calibration: Calibration) -> bytes:
        """The file once more. The model must have the selected weights."""
        return serialize_model(self._model, self.step, self._pixels, self._origin, calibration)

    def state_dict(self) -> dict[str, Any] | None:
        if self.validation is None:
            return None
        start = {"probe_accuracy": self.probe_accuracy, "start_score": self.start_score}
        return {"step": self.step, **asdict(self.validation), **start}

    def load_state_dict(self, state: dict[str, Any] | None, file: bytes, weights: Mapping[str, Tensor]) -> None:
        if not state:
            return
        self.step, self.weights = state["step"], dict(weights)
        self.probe_accuracy, self.start_score = state["probe_accuracy"], state["start_score"]
        self.validation = Evaluation(**{each.name: state[each.name] for each in fields(Evaluation)})
        self.file = file or serialize_model(self._model.with_state(weights), self.step, self._pixels, self._origin)
