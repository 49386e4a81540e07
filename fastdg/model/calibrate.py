"""Calibrates a saved model anew: one that has no calibration, or one that is to work on a new domain."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastdg.common.errors import UserError, listed
from fastdg.config.checks import build
from fastdg.config.presets import Settings
from fastdg.data.split import UNSEEN
from fastdg.data.wilds import VAL
from fastdg.evaluation.calibration import IMAGES_OF, SOURCE_VALIDATION, Calibration, calibrate
from fastdg.model.labelled import ALL_IMAGES, TRAINED, evaluator, labelled_data
from fastdg.models.inference import for_inference
from fastdg.run import ModelCard
from fastdg.run.derived import DerivedFolder, save_derived
from fastdg.run.model_file import load

log = logging.getLogger(__name__)

FEWEST_IMAGES = 10


def calibrate_run(run: Path, out: DerivedFolder, given: Settings) -> Calibration:
    calibration = fit_anew(run, given)
    model = load(run)
    model.read_with(build(given).data.pixel_range)
    save_derived(model, run, out, ModelCard.read(run).training, calibration)
    return calibration


def fit_anew(run: Path, given: Settings) -> Calibration:
    model, runtime, config, index, split, sets = labelled_data(run, given, "calibrate")
    if not (parts := sets.get(SOURCE_VALIDATION) or sets.get(VAL) or sets.get(ALL_IMAGES)):
        seen = "all these images" if TRAINED in sets else "its validation images"
        raise UserError(f"{run} was trained on {seen}. Name other labelled ones with data.root=ROOT.")
    rows = np.concatenate([*parts.values()])
    known = rows[split.label[rows] != UNSEEN]
    if ALL_IMAGES in sets and len(known) < FEWEST_IMAGES:
        raise UserError(f"calibrating needs {FEWEST_IMAGES} images of the model's classes, and has {len(known)}.")
    if ALL_IMAGES not in sets and ModelCard.read(run).adapted:
        raise UserError(
            f"{run} has been adapted, so its sources say nothing of its confidence. "
            "Name labelled images of its new domain with data.root=ROOT."
        )
    fitted_on = SOURCE_VALIDATION if ALL_IMAGES not in sets else f"{IMAGES_OF}{index.root}"
    with evaluator(config, index, split, runtime, model) as (measure, _):
        network = for_inference(model, runtime, measure.batch_size)
        calibration = calibrate(measure, network.features, model.head, rows, fitted_on)
    if absent := np.flatnonzero(split.class_sizes(known) == 0).tolist():
        calibration = _without_forgetting(calibration, ModelCard.read(run).calibration, absent, model.classes)
    return calibration


def _without_forgetting(
    new: Calibration, earlier: Calibration | None, absent: list[int], classes: list[str]
) -> Calibration:
    """Images that lack some classes cannot say what those look like."""
    names = listed([classes[number] for number in absent])
    if not earlier:
        log.warning("there is no image of %s, so the novelty score will take those classes for new ones", names)
        return new
    log.warning("there is no image of %s, so the novelty score stays as it was, as does any threshold of theirs", names)
    if new.thresholds and earlier.thresholds:
        both = enumerate(zip(earlier.thresholds, new.thresholds, strict=True))
        new = replace(new, thresholds=[old if number in absent else own for number, (old, own) in both])
    return replace(new, novelty=earlier.novelty)
