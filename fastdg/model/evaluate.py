"""A saved model's figures, on its run's own split or on other data."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdg.common.errors import TrainingError
from fastdg.common.tracking import Advance, tracked
from fastdg.config.presets import Settings
from fastdg.data import caveats
from fastdg.data.caveats import Caveat
from fastdg.data.wilds import WILDS
from fastdg.evaluation.calibration import SOURCE_VALIDATION, Calibration
from fastdg.evaluation.novelty import Novelty
from fastdg.model.figures import EXTRAS, figures_of
from fastdg.model.labelled import ALL_IMAGES, TRAINED, evaluator, labelled_data
from fastdg.models.classifier import Classifier
from fastdg.models.inference import Plain, for_inference
from fastdg.run import ModelCard
from fastdg.run.caveats import of_model


def evaluate(run: Path, given: Settings) -> dict[str, Any]:
    """As `fastdg evaluate --json` prints it."""
    model, runtime, config, index, split, sets = labelled_data(run, given, "evaluate")
    card = ModelCard.read(run)
    calibration = card.calibration
    novelty = Novelty(calibration.novelty).to(runtime.device) if calibration else None
    figures = {}
    total = sum(len(rows) for parts in sets.values() for rows in parts.values())
    with evaluator(config, index, split, runtime, model) as (measure, loader):
        network = for_inference(model, runtime, measure.batch_size)
        with tracked("measuring", total, "images") as advance:
            described = partial(_with_confidence, model, network, novelty, advance)
            for name, parts in sets.items():
                figures[name] = figures_of(measure.answers(described, parts, EXTRAS), measure, calibration)
    found = caveats.of_data(index, split) + caveats.of_skipped(index, loader.bad.skipped, split)
    if not model.multilabel:
        found += of_model(model.classes, {name: own["by_class"] for name, own in figures.items() if name != TRAINED})
    found += _of_what_it_saw(card, calibration)
    if not sets.keys() & {ALL_IMAGES, TRAINED}:
        found += [Caveat(kind, text) for kind, text in card.init_caveats.items()]
    return {
        "format": 1,
        "data": str(index.root),
        "classes": measure.classes,
        "multilabel": model.multilabel,
        "calibration": calibration
        and {"temperature": calibration.temperature, "fitted_on": calibration.fitted_on, "images": calibration.images},
        "pixels": config.data.pixels,
        "pixel_range": config.data.pixel_range,
        "sets": figures,
        **({"wilds": WILDS[index.layout].described()} if split.wilds else {}),
        "skipped_files": len(index.skipped) + len(loader.bad.reasons),
        "caveats": caveats.as_json(found),
    }


def _with_confidence(
    model: Classifier, network: Plain, novelty: Novelty | None, advance: Advance, images: Tensor
) -> Tensor:
    """The logits, and then the columns that `figures` names."""
    features = network.features(images)
    logits = model.head(features)
    if not logits.isfinite().all():
        raise TrainingError("the model gives logits that are not finite. If it runs in fp16, try train.precision=fp32.")
    confidences = [(logits / temperature).softmax(dim=1).amax(dim=1) for temperature in (1, model.temperature or 1)]
    unusual = novelty(features) if novelty else logits.new_zeros(len(logits))
    advance(len(images))
    return torch.column_stack([logits, *confidences, unusual])


def _of_what_it_saw(card: ModelCard, calibration: Calibration | None) -> Iterator[Caveat]:
    if card.saw_unlabelled:
        text = "The model was adapted to unlabelled images. On their domain, its figures do not show generalization."
        yield Caveat("adapted", text)
    if calibration and not calibration.fitted_on.startswith(SOURCE_VALIDATION):
        text = (
            f"The model was calibrated on {calibration.fitted_on}. On those, whatever follows from that is optimistic."
        )
        yield Caveat("calibrated_elsewhere", text)
