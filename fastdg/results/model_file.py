"""model.safetensors: the weights under the backbone's own names, and in its metadata all that rebuilds the model."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load as deserialize
from safetensors.torch import save
from torch import Tensor

from fastdg.config.schema import ModelConfig
from fastdg.errors import UserError, first_line
from fastdg.models.classifier import Classifier, Normalize
from fastdg.paths import user_path
from fastdg.results.run_folder import MODEL_FILE

FORMAT = 1


def serialize_model(model: Classifier, step: int, pixels: str) -> bytes:
    mean, std = ([round(v, 7) for v in t.flatten().tolist()] for t in (model.normalize.mean, model.normalize.std))
    described = {
        "fastdg_format": FORMAT,
        "step": step,
        "classes": model.classes,
        "feature_scale": model.config.feature_scale,
        "preprocessing": {
            "pixels": pixels,
            "image_size": model.image_size,
            "resize": "bilinear",
            "mean": mean,
            "std": std,
        },
    }
    metadata = {"format": "pt", "model": model.config.name} | {k: json.dumps(v) for k, v in described.items()}
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in _named_tensors(model).items()}
    return save(tensors, metadata)


@torch.no_grad()
def restore_weights(model: Classifier, file: bytes) -> None:
    saved = deserialize(file)
    for name, tensor in _named_tensors(model).items():
        tensor.copy_(saved[name].view(tensor.shape))


def load(run: str | Path) -> Classifier:
    """The selected model of a run's folder or model file: on the CPU, in eval mode, with `.classes`.

    It takes RGB floats from 0 to 1 (or uint8) as [N, 3, S, S], where S is `.image_size`, and gives logits.
    """
    path = user_path(run)
    path = path / MODEL_FILE if path.is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read the model {path}: {first_line(error)}.") from None
    if "fastdg_format" not in metadata:
        raise UserError(f"{path} was not saved by fastdg.")
    if int(metadata["fastdg_format"]) > FORMAT:
        raise UserError(f"{path} has format {metadata['fastdg_format']}, which needs a newer fastdg.")

    config = ModelConfig(metadata["model"], pretrained=False, feature_scale=json.loads(metadata["feature_scale"]))
    preprocessing = json.loads(metadata["preprocessing"])
    model = Classifier(config, json.loads(metadata["classes"]), preprocessing["image_size"])
    model.normalize = Normalize(preprocessing["mean"], preprocessing["std"])
    restore_weights(model, path.read_bytes())
    return model.eval()


def _named_tensors(model: Classifier) -> dict[str, Tensor]:
    return model.backbone.state_dict() | model.head.state_dict(prefix=f"{model.head_name}.")
