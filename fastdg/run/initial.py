"""`model.init`: a new classifier that starts as a trained one, head included."""

import logging
from dataclasses import replace

import torch

from fastdg.common.errors import UserError, listed
from fastdg.config import Config
from fastdg.config.schema import ModelConfig
from fastdg.data.spelling import fold
from fastdg.models.backbones import has_fixed_input
from fastdg.models.classifier import Classifier
from fastdg.run.card import ModelCard, is_fastdg_model, model_path
from fastdg.run.model_file import SavedClassifier

log = logging.getLogger(__name__)


def with_initial_backbone(settings: ModelConfig) -> ModelConfig:
    """The earlier model's file is read as any weights are, so timm can resize a ViT's position embedding."""
    return replace(settings, pretrained=str(model_path(settings.init))) if settings.init else settings


def check_position_grid(file: str, key: str, config: Config) -> None:
    """timm resizes a position embedding as if it were square, so a rectangular one only fits its own size."""
    size = ModelCard.read(file).image_size if is_fastdg_model(file) else None
    if isinstance(size, list) and size != config.data.image_size and has_fixed_input(config.model.name):
        raise UserError(f"the position embedding of {key}={file} needs data.image_size=[{size[0]},{size[1]}].")


def classifier_from_run(config: Config, classes: list[str]) -> Classifier:
    settings, data = config.model, config.data
    earlier = SavedClassifier(ModelCard.read(str(settings.init)))
    if earlier.head.layout:
        raise UserError(
            f"the head of model.init={settings.init} has hidden layers, which a new run's has not. To start from its "
            f"backbone, set model.pretrained={earlier.card.path}."
        )
    needed = {
        "model.name": (earlier.config.name, settings.name),
        "model.feature_scale": (earlier.config.feature_scale, settings.feature_scale),
        "model.backbones": (earlier.config.backbones, settings.backbones),
        "model.standardize": (str(earlier.config.standardize).lower(), str(settings.standardize).lower()),
    }
    if keys := [f"{key}={'null' if old is None else old}" for key, (old, new) in needed.items() if old != new]:
        raise UserError(f"model.init={settings.init} is another kind of model. To go on from it, set {' '.join(keys)}.")
    check_position_grid(str(model_path(str(settings.init))), "model.init", config)
    model = Classifier(with_initial_backbone(settings), classes, data.image_size, "model.init")
    size = str(earlier.image_size).replace(" ", "")
    if model.head.in_features != earlier.head.in_features:
        raise UserError(f"the head of model.init={settings.init} needs data.image_size={size}.")
    for name in ("image_size", "fit", "pixels", "pixel_range", "multilabel"):
        if (old := getattr(earlier, name)) != getattr(data, name):
            log.warning("model.init was trained with data.%s=%s, and this run has %s", name, old, getattr(data, name))
    _copy_head(earlier, model)
    return model


@torch.no_grad()
def _copy_head(earlier: Classifier, model: Classifier) -> None:
    """A new class starts as the mean of the old ones, so that at first it takes no image from them."""
    # Two classes may fold alike if data.rename kept them apart, so the exact name comes first.
    by_name = {name: row for row, name in enumerate(earlier.classes)}
    by_fold = {fold(name): row for name, row in by_name.items() if name not in model.classes}
    rows = {name: row for name in model.classes if (row := by_name.get(name, by_fold.get(fold(name)))) is not None}
    if not rows:
        log.warning("model.init knows none of these classes, so its head is not used. It knows %s", listed([*by_name]))
        return
    for ours, theirs in zip(model.head.parameters(), earlier.head.parameters(), strict=True):
        for number, name in enumerate(model.classes):
            ours[number] = theirs[rows[name]] if name in rows else theirs.mean(dim=0)
    new = [name for name in model.classes if name not in rows]
    log.info(
        "model.init gives the head %d of its %d classes. New: %s", len(rows), len(model.classes), listed(new) or "none"
    )
    if lost := [name for name, row in by_name.items() if row not in rows.values()]:
        log.warning("the new model will not know %s, since this data has no image of them", listed(lost))
