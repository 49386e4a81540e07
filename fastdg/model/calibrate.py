"""Calibrates a saved model anew: one that has no calibration, or one that is to work on a new domain."""

import logging
from dataclasses import replace

import numpy as np

from fastdg.common.errors import UserError, listed
from fastdg.config.presets import Settings
from fastdg.config.sizing import RANGE_KEY
from fastdg.data.split import UNSEEN, all_rows
from fastdg.data.wilds import VAL
from fastdg.evaluation.calibration import IMAGES_OF, SOURCE_VALIDATION, Calibration, calibrate
from fastdg.evaluation.reference import Reference
from fastdg.model.labelled import ALL_IMAGES, TRAINED, labelled
from fastdg.run.derived import DerivedFolder, save_derived
from fastdg.run.model_file import SavedClassifier

log = logging.getLogger(__name__)

FEWEST_IMAGES = 10


def calibrate_run(model: SavedClassifier, out: DerivedFolder, given: Settings) -> Calibration:
    calibration = fit_anew(model, given)
    model.read_with(given.get(RANGE_KEY))
    save_derived(model, out, model.card.training, calibration)
    return calibration


def fit_anew(model: SavedClassifier, given: Settings) -> Calibration:
    with labelled(model, given, "calibrate", sources_only=not given) as data:
        sets, split = data.sets, data.evaluator.split
        if not (parts := sets.get(SOURCE_VALIDATION) or sets.get(VAL) or sets.get(ALL_IMAGES)):
            seen = "all these images" if TRAINED in sets else "its validation images"
            raise UserError(f"{model.run} was trained on {seen}. Name other labelled ones with data.root=ROOT.")
        rows = all_rows(parts)
        known = rows[split.label[rows] != UNSEEN]
        if ALL_IMAGES in sets and len(known) < FEWEST_IMAGES:
            raise UserError(f"calibrating needs {FEWEST_IMAGES} images of the model's classes, and has {len(known)}.")
        if ALL_IMAGES not in sets and model.card.adapted:
            raise UserError(
                f"{model.run} has been adapted, so its sources say nothing of its confidence. "
                "Name labelled images of its new domain with data.root=ROOT."
            )
        fitted_on = f"{IMAGES_OF}{data.evaluator.index.root}" if ALL_IMAGES in sets else SOURCE_VALIDATION
        calibration = calibrate(data.evaluator, data.network.features, model.head, rows, fitted_on)
    absent = np.flatnonzero(split.class_sizes(known) == 0).tolist()
    return _without_forgetting(calibration, model, absent) if absent else calibration


def _without_forgetting(new: Calibration, model: SavedClassifier, absent: list[int]) -> Calibration:
    """Images that lack some classes cannot say what those look like."""
    names, earlier = listed([model.classes[number] for number in absent]), model.card.calibration
    if not earlier:
        log.warning("there is no image of %s, so the novelty score will take those classes for new ones", names)
        return new
    log.warning("there is no image of %s, so the novelty score stays as it was, as does any threshold of theirs", names)
    if new.thresholds and earlier.thresholds:
        both = enumerate(zip(earlier.thresholds, new.thresholds, strict=True))
        new = replace(new, thresholds=[old if number in absent else own for number, (old, own) in both])
    return replace(new, novelty=earlier.novelty, reference=earlier.reference or new.reference)


def known_images(model: SavedClassifier) -> tuple[Calibration, Reference]:
    """If the model's file keeps no reference, its data may still be at hand."""
    calibration = model.card.calibration
    if not (calibration and calibration.reference):
        try:
            calibration = fit_anew(model, {})
        except UserError as error:
            raise UserError(
                f"{model.run} keeps no features of images that it knows. `fastdg calibrate {model.run} "
                f"data.root=LABELLED --out DIR` stores some. Its own data cannot serve: {error}"
            ) from None
    assert calibration.reference
    return calibration, Reference.of_json(calibration.reference)
