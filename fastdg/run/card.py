"""The metadata of model.safetensors, as an object."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from fastdg.common.errors import UserError, check_format, first_line
from fastdg.common.paths import user_path
from fastdg.config.schema import Size
from fastdg.run import upgrade
from fastdg.run.formats import HIDDEN_LAYERS_FORMAT, MODEL_FILE

if TYPE_CHECKING:
    from fastdg.evaluation.calibration import Calibration

DESCRIBED = {"step", "classes", "multilabel", "feature_scale", "backbones", "preprocessing", "training", "calibration"}
DESCRIBED |= {"hidden"}


@dataclass(frozen=True, repr=False)
class ModelCard:
    """What a model's file says about the model, apart from its weights.

    Attributes:
        path: The file.
        name: The backbone's name.
        step: The step that was selected. It is 0 for a probe, and for an average of runs.
        classes: The classes, in the order of the logits.
        multilabel: Whether an image may have any number of them.
        image_size: The `data.image_size` that the model was trained with.
        fit: Its `data.fit`.
        pixels: Its `data.pixels`.
        pixel_range: Its `data.pixel_range`.
        keys: The seed and the `data.` keys of its run.
        precision: What it was trained and measured in.
        retrained: Whether it was trained on its validation images too.
        domains_seen: The domains that it was trained on, or that a model which it started from was.
        saw_unlabelled: Whether it, or a model which it started from, has learnt from images of a new domain.
        derived_by: The command that made it from other models, or `None` if it was trained.
    """

    path: Path
    name: str
    step: int
    classes: list[str]
    multilabel: bool
    feature_scale: float | None
    backbones: int

    image_size: Size
    fit: str
    pixels: str
    pixel_range: list[float] | None
    mean: list[float]
    std: list[float]
    standardize: bool

    keys: dict[str, Any]
    precision: str
    live_bn: bool
    retrained: bool
    domains_seen: list[str]
    training: dict[str, Any]  # the metadata's field of that name, whole. A derived model carries it on
    saw_unlabelled: bool = False
    derived_by: str | None = None
    published: list[str] | None = None  # the timm weights that it, or its teacher, began from. None if unknown
    teacher: str | None = None  # its backbone
    adapted: dict[str, Any] | None = None
    initial_weights: str | None = None  # a digest
    init_caveats: dict[str, str] = field(default_factory=dict)
    split: dict[str, Any] | None = None  # as `Split.record`
    dimmest: int | None = None
    hidden: list[int | str] = field(default_factory=list)  # as `Head.layout`
    calibration_json: dict[str, Any] | None = None

    @staticmethod
    def read(model: str | Path) -> "ModelCard":
        """Reads the card of a `model.safetensors`, or of a folder that holds one."""
        from fastdg.run.reading import Run

        path = model_path(model)
        metadata = _metadata(path)
        described = {name: json.loads(text) for name, text in metadata.items() if name in DESCRIBED}
        described = upgrade.model(described, path, Run(path.parent))
        found = described["training"] | described["preprocessing"] | described
        found |= {"path": path, "name": metadata["model"], "calibration_json": described.get("calibration")}
        return ModelCard(**{each.name: found[each.name] for each in fields(ModelCard) if each.name in found})

    @cached_property
    def calibration(self) -> "Calibration | None":
        """The model's `temperature` and `thresholds`, with what they were `fitted_on`. `None` if it has none."""
        from fastdg.evaluation.calibration import Calibration  # it imports torch

        return Calibration.of_json(self.calibration_json) if self.calibration_json else None

    def __repr__(self) -> str:
        return f"<ModelCard {self.path}: {self.name}, {len(self.classes)} classes, image_size={self.image_size}>"


def model_path(model: str | Path) -> Path:
    path = user_path(model)
    return path / MODEL_FILE if path.is_dir() else path


def is_fastdg_model(path: str | Path) -> bool:
    with suppress(UserError):
        return bool(_metadata(user_path(path)))
    return False


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        hint = " That is a sweep: name one of its runs." if path.with_name("sweep.json").exists() else ""
        raise UserError(f"cannot read the model {path}: {first_line(error)}.{hint}") from None
    if "fastdg_format" not in metadata:
        raise UserError(f"{path} is not a model that was saved by fastdg.")
    check_format(path, int(metadata["fastdg_format"]), HIDDEN_LAYERS_FORMAT)
    return metadata
