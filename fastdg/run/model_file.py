"""model.safetensors: the weights under the backbone's own names, and in its metadata all that rebuilds the model."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load as deserialize
from safetensors.torch import save
from torch import Tensor

from fastdg.common.paths import user_path
from fastdg.config import Config
from fastdg.config.checks import flatten
from fastdg.config.schema import ModelConfig
from fastdg.data.frame import Frame
from fastdg.data.synthetic import ROOT_NAME
from fastdg.evaluation.calibration import Calibration
from fastdg.models.classifier import Classifier, Normalize
from fastdg.models.transforms.lora import clear_adapters, merged_state
from fastdg.run.card import ModelCard
from fastdg.run.formats import MODEL_FORMAT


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
    if calibration:
        described["calibration"] = asdict(calibration)
    metadata = {"format": "pt", "model": model.config.name} | {k: json.dumps(v) for k, v in described.items()}
    return save(named_weights(model), metadata)


def frame_of(model: Classifier) -> Frame:
    return Frame.of(model.image_size, model.fit)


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


def load(run: str | Path, device: str | torch.device = "cpu") -> Classifier:
    """Loads a trained model.

    Args:
        run: A run's folder, or its `model.safetensors`.
        device: Where to put the model.

    Returns:
        An `nn.Module` in eval mode. It takes RGB images `[N, 3, H, W]`, as floats from 0 to 1 or as uint8, normalises
            them and gives logits. `classes` names the logits. `image_size`, `fit`, `pixels`, `pixel_range` and
            `multilabel` are the `data.` keys of those names that it was trained with. Divide the logits by its
            `temperature` for a calibrated confidence. With several labels, `thresholds` has the logit from which each
            class is present. Those two are `None` if the model has not been calibrated.
    """
    card = ModelCard.read(run)
    config = ModelConfig(card.name, pretrained=False, feature_scale=card.feature_scale)
    config.backbones, config.standardize = card.backbones, card.standardize
    model = Classifier(config, card.classes, card.image_size)
    model.normalize = Normalize(card.mean, card.std, card.standardize)
    model.pixels, model.pixel_range, model.dimmest = card.pixels, card.pixel_range, card.dimmest
    model.fit, model.multilabel = card.fit, card.multilabel
    if card.calibration:
        model.temperature, model.thresholds = card.calibration.temperature, card.calibration.thresholds
    restore_weights(model, card.path.read_bytes())
    return model.to(device).eval()


def _head_state(model: Classifier) -> dict[str, Tensor]:
    return model.head.state_dict(prefix=f"{model.head_name}.")
