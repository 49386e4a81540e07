"""A saved model's figures, on its run's own split or on other data."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.config.presets import Settings
from fastdg.config.python_values import python_settings
from fastdg.data import caveats
from fastdg.data.caveats import Caveat
from fastdg.data.in_memory import data_keys
from fastdg.data.wilds import TEST, VAL, WILDS
from fastdg.evaluation.calibration import SOURCE_VALIDATION
from fastdg.model.decision import Decider, Options
from fastdg.model.figures import EXTRAS, figures_of
from fastdg.model.labelled import ALL_IMAGES, TRAINED, labelled
from fastdg.model.serving import require_finite
from fastdg.run import ModelCard
from fastdg.run.caveats import of_model
from fastdg.run.model_file import SavedClassifier

OF_A_CALIBRATION = "temperature", "fitted_on", "images"


class Figures(dict[str, Any]):
    """A dictionary with the fields of `fastdg evaluate --json`, each of which is also an attribute.

    So are the fields of the main set, as in `figures.accuracy`, `figures.by_domain` and `figures.confusion`. That set
    is the images of other data, or the run's target, or else its source validation. `figures.sets` has them all.
    """

    @property
    def main_set(self) -> str:
        """Its name."""
        order = ALL_IMAGES, "target", TEST, SOURCE_VALIDATION, VAL, *self["sets"]
        return next(name for name in order if name in self["sets"])

    def __missing__(self, name: str) -> Any:
        if not self.get("sets"):
            raise KeyError(name)
        return self["sets"][self.main_set][name]

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"these figures have no field '{name}'", name=name, obj=self) from None

    def __repr__(self) -> str:
        sets = [f"{name} {own['accuracy']:.1%} of {own['images']:,}" for name, own in self["sets"].items()]
        return "\n".join([f"<Figures: {', '.join(sets)}>", *(f"caveat: {each['text']}" for each in self["caveats"])])


def evaluate_any(model: SavedClassifier, data: Any, keys: Mapping[str, Any]) -> Figures:
    """For `Model.evaluate`. Data in memory is stored only for as long as it is measured."""
    if isinstance(data, Mapping) and all(str(key).startswith(("data.", "train.")) for key in data):
        data, keys = None, {**data, **keys}
    if "train.device" in (given := python_settings(keys)):
        raise UserError("in place of train.device, give the device to fastdg.load, or move the model with model.to(…).")
    if data is None:
        return evaluate(model, given)
    with TemporaryDirectory(prefix="fastdg-") as folder:
        given |= data_keys(data, Path(folder), given)
        if given.pop("data.multilabel", False) and not model.multilabel:
            raise UserError("some of these images have several labels or none, and the model gives each image one.")
        found = evaluate(model, given)
    if not isinstance(data, str | os.PathLike):
        found["data"] = None
    for mistake in (each for own in found["sets"].values() for each in own["mistakes"]):
        if mistake["path"].startswith(folder):
            mistake |= {"path": None, "row": int(Path(mistake["path"]).stem)}
    return found


def evaluate(model: SavedClassifier, given: Settings) -> Figures:
    calibration = model.card.calibration
    with labelled(model, given, "evaluate") as data:
        evaluator, total = data.evaluator, sum(len(rows) for parts in data.sets.values() for rows in parts.values())
        decider = Decider(data.model, Options(calibrated=bool(calibration), novelty=bool(calibration)))

        def described(images: Tensor) -> Tensor:
            """The logits, and then the columns that `figures` names."""
            said = decider(data.network.features(images))
            logits, novelty = require_finite(said["logits"]), said.get("novelty", images.new_zeros(len(images)))
            advance(len(images))
            return torch.column_stack([logits, logits.softmax(dim=1).amax(dim=1), said["confidences"][:, 0], novelty])

        with tracked("measuring", total, "images") as advance:
            answers = ((name, evaluator.answers(described, parts, EXTRAS)) for name, parts in data.sets.items())
            sets = {name: figures_of(own, evaluator, calibration) for name, own in answers}
    index, split = evaluator.index, evaluator.split
    found = caveats.of_data(index, split) + caveats.of_skipped(index, data.bad.skipped, split)
    if not model.multilabel:
        found += of_model(model.classes, {name: own["by_class"] for name, own in sets.items() if name != TRAINED})
    found += _of_what_it_saw(model.card)
    if not sets.keys() & {ALL_IMAGES, TRAINED}:
        found += [Caveat(kind, text) for kind, text in model.card.init_caveats.items()]
    return Figures(
        format=1,
        data=str(index.root),
        classes=evaluator.classes,
        multilabel=model.multilabel,
        calibration=calibration and {name: getattr(calibration, name) for name in OF_A_CALIBRATION},
        pixels=data.config.pixels,
        pixel_range=data.config.pixel_range,
        sets=sets,
        **({"wilds": WILDS[index.layout].described()} if split.wilds else {}),
        skipped_files=len(data.bad.skipped),
        caveats=caveats.as_json(found),
    )


def _of_what_it_saw(card: ModelCard) -> Iterator[Caveat]:
    if card.saw_unlabelled:
        text = (
            "The model has learnt from images of a new domain. On that domain, its figures do not show generalization."
        )
        yield Caveat("adapted", text)
    if card.training.get("saw_labels"):
        text = "It was held to its earlier answers on source validation, so other images show better what it forgot."
        yield Caveat("held_to_validation", text)
    if card.calibration and not (images := card.calibration.fitted_on).startswith(SOURCE_VALIDATION):
        text = f"The model was calibrated on {images}. On those, whatever follows from that is optimistic."
        yield Caveat("calibrated_elsewhere", text)
