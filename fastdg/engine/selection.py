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
        self.model, self._pixels, self._origin = model, pixels, origin
        self.step = 0
        self.validation: Evaluation | None = None
        self.file = b""  # model.safetensors
        self.weights: dict[str, Tensor] = {}  # those that train, if some are frozen. A checkpoint then has no file

    def is_beaten_by(self, validation: Evaluation) -> bool:
        """Of trained steps that are equally good, the first stays. Step 0 gives way to one that is as good."""
        if self.validation is None:
            return True
        is_level_with_start = self.step == 0 and validation.score == self.validation.score
        return validation.score > self.validation.score or is_level_with_start

    def take(self, step: int, validation: Evaluation) -> bytes:
        """Selects the model as it is now, and returns its file."""
        self.step, self.validation = step, validation
        if self.model.frozen_tensors:
            self.weights = {name: value.to("cpu", copy=True) for name, value in self.model.moving_state().items()}
        self.file = serialize_model(self.model, step, self._pixels, self._origin)
        return self.file

    def with_calibration(self, calibration: Calibration | None) -> bytes:
        """The file once more. The model must have the selected weights."""
        return serialize_model(self.model, self.step, self._pixels, self._origin, calibration)

    def state_dict(self) -> dict[str, Any] | None:
        return {"step": self.step, **asdict(self.validation)} if self.validation else None

    def load_state_dict(self, state: dict[str, Any] | None, file: bytes, weights: Mapping[str, Tensor]) -> None:
        if not state:
            return
        self.step, self.weights = state["step"], dict(weights)
        self.validation = Evaluation(**{each.name: state[each.name] for each in fields(Evaluation)})
        self.file = file or serialize_model(self.model.with_state(weights), self.step, self._pixels, self._origin)
