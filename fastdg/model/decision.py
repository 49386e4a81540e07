"""From a model's logits to its answer. `predict` runs this module, and the ONNX file holds it."""

import logging
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdg.common.errors import UserError
from fastdg.evaluation.calibration import Calibration
from fastdg.evaluation.novelty import Novelty
from fastdg.evaluation.rejection import cut_for, highest_precision, labels_lacking
from fastdg.models.classifier import Classifier
from fastdg.run import ModelCard

log = logging.getLogger(__name__)


class Options(NamedTuple):
    """The flags that `predict` and `export` share."""

    calibrated: bool = False
    top: int | None = None
    reject_below: float | None = None
    wanted_precision: float | None = None
    novelty: bool = False


class Decider(nn.Module):
    thresholds: Tensor

    def __init__(
        self,
        model: Classifier,
        temperature: float = 1.0,
        top: int = 1,
        reject_below: float | None = None,
        novelty: Novelty | None = None,
    ) -> None:
        super().__init__()
        self.model, self.novelty = model, novelty
        self.temperature, self.top, self.reject_below = temperature, top, reject_below
        self.register_buffer("thresholds", torch.tensor(model.thresholds or [0.0] * len(model.classes)))
        self.to(model.head.weight.device).eval()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """docs/models.md lists the outputs."""
        features = self.model.features(images)
        logits = self.model.head(features)
        outputs = {"logits": logits}
        if self.model.multilabel:
            outputs |= {"present": logits >= self.thresholds, "confidences": (logits / self.temperature).sigmoid()}
        else:
            shares = (logits / self.temperature).softmax(dim=1)
            confidences, labels = shares.max(dim=1, keepdim=True) if self.top == 1 else shares.topk(self.top, dim=1)
            outputs |= {"labels": labels, "confidences": confidences}
        if self.reject_below is not None:
            outputs["rejected"] = outputs["confidences"][:, 0] < self.reject_below
        if self.novelty:
            outputs["novelty"] = self.novelty(features)
        return outputs


def build_decider(run: Path, model: Classifier, options: Options) -> Decider:
    is_calibrated = options.calibrated or options.wanted_precision is not None
    for name in ("top", "reject_below", "wanted_precision"):
        if model.multilabel and getattr(options, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise UserError(f"{flag} needs one class for each image. This model gives each class its own threshold.")
    if model.multilabel and not model.thresholds:
        log.warning("this model has no thresholds, so a class is present from 50%. `fastdg calibrate` fits them")
    if (options.top or 1) > len(model.classes):
        raise UserError(f"--top {options.top} is more than the model's {len(model.classes)} classes.")
    if not (is_calibrated or options.novelty):
        return Decider(model, top=options.top or 1, reject_below=options.reject_below)

    if (calibration := ModelCard.read(run).calibration) is None:
        raise UserError(f"{run} has not been calibrated. `fastdg calibrate {run} --out DIR` writes a model that is.")
    threshold = options.reject_below
    if options.wanted_precision is not None:
        threshold = _threshold_for(options.wanted_precision, calibration, run)
    novelty = Novelty(calibration.novelty) if options.novelty else None
    return Decider(model, calibration.temperature if is_calibrated else 1.0, options.top or 1, threshold, novelty)


def _threshold_for(precision: float, calibration: Calibration, run: Path) -> float:
    if (cut := cut_for(calibration.curve, precision)) is None:
        cure = "More labels would hardly help"
        if more := labels_lacking(calibration.curve, precision):
            cure = (
                f"If further images fare as these do, it takes about {more:,} more labels. "
                f"Give all the labelled images to `fastdg calibrate {run} data.root=FOLDER --out DIR`"
            )
        raise UserError(
            f"{calibration.images:,} labels ({calibration.fitted_on}) cannot show that any threshold gives a precision "
            f"of {precision:g}. {cure}. What they do support is --wanted-precision "
            f"{highest_precision(calibration.curve):g}, and --reject-below P sets a threshold that promises nothing."
        )
    log.info(
        "rejecting a calibrated confidence below %.4f. On %s that keeps %d of %d images, and %.1f%% of them are right. "
        "The wanted precision holds with 95%% confidence for images like those, and not for another domain",
        *(cut.threshold, calibration.fitted_on, cut.kept, calibration.images, 100 * cut.right / cut.kept),
    )
    return cut.threshold
