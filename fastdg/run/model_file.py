"""model.safetensors: the weights under the backbone's own names, and in its metadata all that rebuilds the model."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load as deserialize
from safetensors.torch import load_file, save
from torch import Tensor

from fastdg.common.paths import user_path
from fastdg.config import Config
from fastdg.config.checks import flatten
from fastdg.config.schema import ModelConfig
from fastdg.data.synthetic import ROOT_NAME
from fastdg.evaluation.calibration import Calibration
from fastdg.models.classifier import Classifier, Head, Normalize
from fastdg.models.transforms.lora import clear_adapters, merged_state
from fastdg.run.card import ModelCard
from fastdg.run.formats import HIDDEN_LAYERS_FORMAT, MODEL_FILE, MODEL_FORMAT


def origin(untrained: Classifier, config: Config, seen: Mapping[str, Any], precision: str) -> dict[str, Any]:
    """The metadata's `training`: what a model started from, and what it saw."""
    keys = {key: value for key, value in flatten(asdict(config)).items() if key.startswith("data.") or key == "seed"}
    if config.data.root not in (None, ROOT_NAME):
        keys["data.root"] = str(user_path(str(config.data.root)).absolute())
    return {
        "keys": keys,
        **seen,
        "initial_weights": _digest(untrained.parameters()),
        "retrained": config.train.retrain,
        "precision": precision,
        "live_bn": untrained.has_live_bn(),
    }


def pretrained_digest(untrained: Classifier) -> str:
    """Of the backbone alone. It is the same whatever is to be tuned."""
    return _digest(value for _, value in sorted(merged_state(untrained.backbone).items()))


def weights_digest(path: Path) -> str:
    return _digest(value for _, value in sorted(load_file(path).items()))


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def serialize_model(
    model: Classifier, step: int, pixels: str, training: dict[str, Any], calibration: Calibration | None = None
) -> bytes:
    mean, std = ([round(v, 7) for v in t.flatten().tolist()] for t in (model.normalize.mean, model.normalize.std))
    preprocessing = {"pixels": pixels, "image_size": model.image_size, "resize": "bilinear", "mean": mean, "std": std}
    preprocessing |= {"fit": model.fit, "standardize": model.config.standardize}
    preprocessing["pixel_range"] = training.get("keys", {}).get("data.pixel_range")
    described = {
        "fastdg_format": MODEL_FORMAT,
        "step": step,
        "classes": model.classes,
        "feature_scale": model.config.feature_scale,
        "backbones": model.config.backbones,
        "training": training,
        "preprocessing": preprocessing,
        "multilabel": model.multilabel,
    }
    if model.head.layout:
        described |= {"fastdg_format": HIDDEN_LAYERS_FORMAT, "hidden": model.head.layout}
    if calibration:
        described["calibration"] = asdict(calibration)
    metadata = {"format": "pt", "model": model.config.name} | {k: json.dumps(v) for k, v in described.items()}
    return save(named_weights(model), metadata)


def named_weights(model: Classifier) -> dict[str, Tensor]:
    """A copy on the host, under the names that the original model has, with any adapters merged."""
    tensors = merged_state(model.backbone) | _head_state(model)
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


@torch.no_grad()
def set_weights(model: Classifier, weights: Mapping[str, Tensor]) -> None:
    for name, tensor in (clear_adapters(model.backbone) | _head_state(model)).items():
        tensor.copy_(weights[name].view(tensor.shape))


def restore_weights(model: Classifier, file: bytes) -> None:
    set_weights(model, deserialize(file))


class SavedClassifier(Classifier):
    """A classifier as its file has it, in eval mode. `fastdg.model.trained.Model` describes its attributes."""

    precision = "auto"  # what it is served in

    def __init__(self, card: ModelCard) -> None:
        config = ModelConfig(card.name, pretrained=False, feature_scale=card.feature_scale)
        config.backbones, config.standardize = card.backbones, card.standardize
        super().__init__(config, card.classes, card.image_size)
        if card.hidden:
            self.head = Head(self.head.in_features, len(card.classes), 0, card.feature_scale, card.hidden)
        self.card, self.normalize = card, Normalize(card.mean, card.std, card.standardize)
        self.fit, self.multilabel = card.fit, card.multilabel
        self.pixels, self.pixel_range = card.pixels, card.pixel_range
        self.dimmest = card.dimmest  # as `dimmest_of`. An older model lacks it, and may have learnt from misread files
        self.temperature = card.calibration.temperature if card.calibration else None
        self.thresholds = card.calibration.thresholds if card.calibration else None
        restore_weights(self, card.path.read_bytes())
        self.eval()

    @property
    def run(self) -> Path:
        """What a command would name it by."""
        return self.card.path.parent if self.card.path.name == MODEL_FILE else self.card.path

    def read_with(self, pixel_range: Any) -> None:
        """Takes a user's range, if there is one, and doubts no file that is read with it."""
        if pixel_range:
            self.pixel_range, self.dimmest = pixel_range, 0


def _head_state(model: Classifier) -> dict[str, Tensor]:
    return model.head.state_dict(prefix=f"{model.head_name}.")
