"""model.safetensors: the weights under the backbone's own names, and in its metadata all that rebuilds the model."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load as deserialize
from safetensors.torch import save
from torch import Tensor

from fastdg.common.errors import UserError, first_line
from fastdg.common.paths import user_path
from fastdg.config import Config, load_config
from fastdg.config.checks import KEYS, flatten
from fastdg.config.presets import Settings
from fastdg.config.schema import ModelConfig, Size
from fastdg.data.frame import Frame
from fastdg.data.synthetic import ROOT_NAME
from fastdg.evaluation.calibration import Calibration
from fastdg.models.classifier import Classifier, Normalize
from fastdg.models.transforms.lora import clear_adapters, merged_state
from fastdg.run.formats import check_format
from fastdg.run.images import Stored
from fastdg.run.run_folder import MODEL_FILE, RunFolder
from fastdg.runtime.precision import DTYPES

FORMAT = 4  # of a model that reads its files as channels
PAIRED_FORMAT = 3  # of one that has two backbones, or standardises its images
FRAMED_FORMAT = 2
PLAIN_FORMAT = 1  # of a model with one label and a squashed square, which an earlier fastdg uses rightly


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
    if pixel_range := training.get("keys", {}).get("data.pixel_range"):
        preprocessing["pixel_range"] = pixel_range
    preprocessing["fit"] = model.fit
    if model.config.standardize:
        preprocessing["standardize"] = True
    described = {
        "fastdg_format": format_for(model, pixels),
        "step": step,
        "classes": model.classes,
        "feature_scale": model.config.feature_scale,
        "training": training,
        "preprocessing": preprocessing,
        "multilabel": model.multilabel,
    }
    if model.config.backbones > 1:
        described["backbones"] = model.config.backbones
    if calibration:
        described["calibration"] = asdict(calibration)
    metadata = {"format": "pt", "model": model.config.name} | {k: json.dumps(v) for k, v in described.items()}
    return save(named_weights(model), metadata)


def format_for(model: Classifier, pixels: str | None = None) -> int:
    if (pixels or model.pixels) == "channels":
        return FORMAT
    if model.config.backbones > 1 or model.config.standardize:
        return PAIRED_FORMAT
    return PLAIN_FORMAT if frame_of(model).is_squashed_square and not model.multilabel else FRAMED_FORMAT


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
    path = model_path(run)
    metadata = _metadata(path)
    config = ModelConfig(metadata["model"], pretrained=False, feature_scale=json.loads(metadata["feature_scale"]))
    config.backbones = int(metadata.get("backbones", 1))
    preprocessing = json.loads(metadata["preprocessing"])
    config.standardize = preprocessing.get("standardize", False)
    model = Classifier(config, json.loads(metadata["classes"]), preprocessing["image_size"])
    model.normalize = Normalize(preprocessing["mean"], preprocessing["std"], config.standardize)
    model.pixels = preprocessing.get("pixels", "plain")
    model.pixel_range = preprocessing.get("pixel_range")
    model.dimmest = json.loads(metadata.get("training", "{}")).get("dimmest")
    model.fit, model.multilabel = preprocessing.get("fit", "squash"), json.loads(metadata.get("multilabel", "false"))
    if calibration := stored_calibration(path):
        model.temperature, model.thresholds = calibration.temperature, calibration.thresholds
    restore_weights(model, path.read_bytes())
    return model.to(device).eval()


def training_settings(run: str | Path) -> tuple[Settings, Stored]:
    """The keys that made the model's split, and what has the fingerprints of its data."""
    path = model_path(run)
    metadata = _metadata(path)
    if "training" in metadata:
        training = json.loads(metadata["training"])
        return {key: value for key, value in training["keys"].items() if key in KEYS}, training
    folder = RunFolder(path.parent)  # an older model does not say, but its folder does
    preprocessing = json.loads(metadata["preprocessing"])
    keys: Settings = flatten(asdict(load_config(folder.config))) if folder.config.exists() else {}
    result = json.loads(folder.result.read_bytes()) if folder.result.exists() else {}
    return keys | {"data.image_size": preprocessing["image_size"]}, result


def stored_origin(run: str | Path) -> dict[str, Any]:
    return dict(json.loads(_metadata(model_path(run)).get("training", "{}")))


def stored_calibration(run: str | Path) -> Calibration | None:
    stored = _metadata(model_path(run)).get("calibration")
    return Calibration.of_json(json.loads(stored)) if stored else None


def stored_step(run: str | Path) -> int:
    return int(_metadata(model_path(run))["step"])


def stored_classes(run: str | Path) -> list[str]:
    return list(json.loads(_metadata(model_path(run))["classes"]))


def stored_image_size(run: str | Path) -> Size:
    size: Size = json.loads(_metadata(model_path(run))["preprocessing"])["image_size"]
    return size


def stored_name(run: str | Path) -> str:
    return _metadata(model_path(run))["model"]


def is_fastdg_model(path: str | Path) -> bool:
    with suppress(UserError):
        return bool(_metadata(user_path(path)))
    return False


def stored_precision(run: str | Path) -> str:
    """What the model was trained and measured in. An older model does not say, but its folder does."""
    path = model_path(run)
    precision = stored_origin(path).get("precision")
    if precision is None and path.name == MODEL_FILE:
        precision = RunFolder(path.parent).precision()
    return precision if precision in DTYPES else "fp32"


def stored_live_bn(run: str | Path) -> bool:
    """Whether its batch norm, if it has any, was live in training. An older model does not say, but its folder does."""
    path = model_path(run)
    if (live_bn := stored_origin(path).get("live_bn")) is not None:
        return bool(live_bn)
    config_file = RunFolder(path.parent).config
    model = load_config(config_file).model if path.name == MODEL_FILE and config_file.exists() else ModelConfig()
    return not model.freeze_bn and model.tune == "all"


def model_path(run: str | Path) -> Path:
    path = user_path(run)
    return path / MODEL_FILE if path.is_dir() else path


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        hint = " That is a sweep: name one of its runs." if path.with_name("sweep.json").exists() else ""
        raise UserError(f"cannot read the model {path}: {first_line(error)}.{hint}") from None
    if "fastdg_format" not in metadata:
        raise UserError(f"{path} is not a model that was saved by fastdg.")
    check_format(path, int(metadata["fastdg_format"]), FORMAT)
    return metadata


def _head_state(model: Classifier) -> dict[str, Tensor]:
    return model.head.state_dict(prefix=f"{model.head_name}.")
