"""From a model's features to its answer. `predict` runs this module, and the ONNX file holds it."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastdg.common.errors import UserError, check_range, suggest
from fastdg.evaluation.calibration import Calibration
from fastdg.evaluation.novelty import Novelty
from fastdg.evaluation.rejection import cut_for, highest_precision, labels_lacking
from fastdg.run.model_file import SavedClassifier

log = logging.getLogger(__name__)


class Options(NamedTuple):
    """What `predict` and `export` share."""

    calibrated: bool = False
    top: int | None = None
    reject_below: float | None = None
    wanted_precision: float | None = None
    novelty: bool = False
    are_flags: bool = False  # whether a command has given them, for messages

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        if unknown := given.keys() - Options._fields:
            raise UserError(f"unknown option '{min(unknown)}'. {suggest(min(unknown), Options._fields[:-1])}")
        return Options(**given)

    def spelled(self, name: str) -> str:
        return f"--{name.replace('_', '-')}" if self.are_flags else name


class Decider(nn.Module):
    thresholds: Tensor

    def __init__(self, model: SavedClassifier, options: Options) -> None:
        super().__init__()
        _check(options, model)
        self.head, self.task, self.multilabel = model.head, model.task, model.multilabel
        self.top, self.reject_below, self.temperature, self.novelty = options.top or 1, options.reject_below, 1.0, None
        self.register_buffer("thresholds", model.head.bias.new_tensor(model.thresholds or [0] * len(model.classes)))
        if calibration := model.card.calibration:
            if options.calibrated or options.wanted_precision is not None:
                self.temperature = calibration.temperature
            if options.wanted_precision is not None:
                self.reject_below = _threshold_for(options.wanted_precision, calibration, options, model)
            if options.novelty:
                self.novelty = Novelty(calibration.novelty).to(self.thresholds.device)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """docs/models.md lists the outputs."""
        logits = self.head(features)
        shares = self.task.probabilities(logits / self.temperature)
        outputs = {"logits": logits, "probabilities": shares}
        if self.multilabel:
            outputs |= {"present": logits >= self.thresholds, "confidences": shares}
        else:
            confidences, labels = shares.max(dim=1, keepdim=True) if self.top == 1 else shares.topk(self.top, dim=1)
            outputs |= {"labels": labels, "confidences": confidences}
        if self.reject_below is not None:
            outputs["rejected"] = outputs["confidences"][:, 0] < self.reject_below
        if self.novelty:
            outputs["novelty"] = self.novelty(features)
        return outputs


def _check(options: Options, model: SavedClassifier) -> None:
    for name, limits in {"top": (1, len(model.classes)), "reject_below": (0, 1), "wanted_precision": (0, 1)}.items():
        if model.multilabel and getattr(options, name) is not None:
            why = "This model gives each class its own threshold"
            raise UserError(f"{options.spelled(name)} needs one class for each image. {why}.")
        check_range(options.spelled(name), getattr(options, name), *limits)
    if options.reject_below is not None and options.wanted_precision is not None:
        raise UserError("reject_below and wanted_precision each set the threshold. Give only one of them.")
    if not model.card.calibration and (options.calibrated or options.novelty or options.wanted_precision is not None):
        raise UserError(f"{model.run} has not been calibrated. `fastdg calibrate {model.run} --out DIR` does that.")
    if model.multilabel and not model.thresholds:
        log.warning("this model has no thresholds, so a class is present from 50%. `fastdg calibrate` fits them")


def _threshold_for(precision: float, calibration: Calibration, options: Options, model: SavedClassifier) -> float:
    if (cut := cut_for(calibration.curve, precision)) is None:
        cure = "More labels would hardly help"
        if more := labels_lacking(calibration.curve, precision):
            cure = (
                f"If further images fare as these do, it takes about {more:,} more labels. "
                f"Give all the labelled images to `fastdg calibrate {model.run} data.root=FOLDER --out DIR`"
            )
        raise UserError(
            f"{calibration.images:,} labels ({calibration.fitted_on}) cannot show that any threshold gives a precision "
            f"of {precision:g}. {cure}. What they do support is {options.spelled('wanted_precision')} "
            f"{highest_precision(calibration.curve):g}, and {options.spelled('reject_below')} promises nothing."
        )
    log.info(
        "rejecting a calibrated confidence below %.4f. On %s that keeps %d of %d images, and %.1f%% of them are right. "
        "The wanted precision holds with 95%% confidence for images like those, and not for another domain",
        *(cut.threshold, calibration.fitted_on, cut.kept, calibration.images, 100 * cut.right / cut.kept),
    )
    return cut.threshold
