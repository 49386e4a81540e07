"""Calibrates a saved model anew: one that has no calibration, or one that is to work on a new domain."""

import logging
from pathlib import Path

import numpy as np

from fastdg.common.errors import UserError
from fastdg.config.presets import Settings
from fastdg.evaluation.calibration import SOURCE_VALIDATION, Calibration, calibrate
from fastdg.inference.labelled import ALL_IMAGES, evaluator, labelled_data
from fastdg.models.inference import for_inference
from fastdg.results.derived import carried_origin, refuse_taken, save_derived
from fastdg.results.model_file import load

log = logging.getLogger(__name__)


def calibrate_run(run: Path, out: Path, given: Settings) -> Calibration:
    refuse_taken(out)
    model, runtime, config, index, split, sets = labelled_data(run, given, "calibrate")
    if not (parts := sets.get(SOURCE_VALIDATION) or sets.get(ALL_IMAGES)):
        raise UserError(f"{run} was trained on its validation images. Name other labelled ones with data.root=ROOT.")
    origin = carried_origin(run)
    if SOURCE_VALIDATION in sets and "adapted" in origin:
        log.warning("an adapted model no longer suits its sources. Better name labelled images of its new domain")
    fitted_on = SOURCE_VALIDATION if SOURCE_VALIDATION in sets else f"the images of {index.root}"
    with evaluator(config, index, split, runtime, model) as (measure, _):
        network = for_inference(model, runtime, measure.batch_size)
        calibration = calibrate(measure, network.features, model.head, np.concatenate([*parts.values()]), fitted_on)
    save_derived(load(run), run, out, origin, calibration)
    return calibration
