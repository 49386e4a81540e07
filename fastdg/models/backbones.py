"""Feature extractors by name: any of timm's, torchvision's AlexNet, and two small networks for digits."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torchvision
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import PretrainedCfg, get_pretrained_cfg, is_model, list_models, list_pretrained, split_model_name_tag
from torch import Tensor, nn

from fastdg.common.errors import UserError, first_line, suggest
from fastdg.common.paths import user_path
from fastdg.config.schema import ModelConfig, Size, as_shape
from fastdg.models.small import SMALL_NETWORKS

log = logging.getLogger(__name__)

ALEXNET, SIGLIP = "alexnet", "vit_base_patch16_siglip_224.webli"
# These come from open_clip's repositories, so that one download also has the text encoder.
OPEN_CLIP_FILES = {SIGLIP: "timm/ViT-B-16-SigLIP", "vit_base_patch16_siglip_224.v2_webli": "timm/ViT-B-16-SigLIP2"}


@dataclass(frozen=True)
class Backbone:
    network: nn.Module  # normalised images -> features [N, F]
    head_name: str  # what the original model calls its classifier
    quarters: list[str]  # where they can be told: MixStyle's layers. The last is SFA's "penultimate" one
    stages: list[str]  # the modules that end each stage, or each block of a transformer with one stage
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


def create_backbone(
    name: str, pretrained: bool | str, image_size: Size, key: str = "model.pretrained", part: str = ""
) -> Backbone:
    """`pretrained` may be a safetensors file. `key` is the setting that it came from, for messages.

    If some of the file's names begin with `part`, those are the weights.
    """
    check_name(name)
    weights = _read_weights(user_path(pretrained), key) if isinstance(pretrained, str) else None
    if weights and any(name.startswith(part) for name in weights):
        weights = {name.removeprefix(part): value for name, value in weights.items() if name.startswith(part)}
    if name in SMALL_NETWORKS and pretrained is True:
        log.warning("%s has no pretrained weights, so it starts from random ones", name)

    try:
        if name in SMALL_NETWORKS:
            network, blocks = SMALL_NETWORKS[name](), ["blocks.0", "blocks.1", "blocks.2", "blocks.3"]
            backbone = Backbone(network, "fc", blocks[:-1], blocks, *network.normalization)
        elif name == ALEXNET:
            backbone = _alexnet(pretrained is True)
        else:
            backbone = _timm(name, pretrained is True, weights, image_size)
        if weights is not None:
            _check_covers(weights, backbone.network)
            if name in (*SMALL_NETWORKS, ALEXNET):
                backbone.network.load_state_dict(weights, strict=False)
    except Exception as error:  # the hub, the network and timm share no error type
        if weights is not None:
            raise UserError(f"{key}={pretrained} does not fit {name}: {' '.join(str(error).split()[:40])}") from None
        if not pretrained:
            raise UserError(f"cannot build {name} at data.image_size={image_size}: {first_line(error)}.") from None
        raise UserError(
            f"cannot download the weights of {name}: {first_line(error)}. Fetch them elsewhere and set "
            f"{key}=FILE.safetensors, or set {key}=false to start from random weights.{_other_weights(name)}"
        ) from None
    return backbone


def has_pretrained_weights(model: ModelConfig) -> bool:
    is_published = model.pretrained is True and model.name not in SMALL_NETWORKS
    return is_published or bool(model.init) or isinstance(model.pretrained, str)


def has_fixed_input(name: str) -> bool:
    """Whether it is built for one size of image, as a ViT is."""
    published = get_pretrained_cfg(name)
    return bool(published and published.fixed_input_size)


def published_as(model: ModelConfig) -> PretrainedCfg | None:
    """timm's record of the weights that would be downloaded."""
    check_name(model.name)
    return get_pretrained_cfg(model.name) if model.pretrained is True else None


def open_clip_repository(name: str) -> str | None:
    published = get_pretrained_cfg(name)  # the name may have no tag
    return OPEN_CLIP_FILES.get(f"{published.architecture}.{published.tag}") if published else None


def domain_backbone_for(name: str) -> str:
    """DCAug's domain classifier is a ResNet-18: with the classifier's training recipe, where timm has that."""
    if name in SMALL_NETWORKS:
        return name
    same_recipe = f"resnet18.{split_model_name_tag(name)[1]}"
    return same_recipe if same_recipe in list_pretrained("resnet18.*") else "resnet18.tv_in1k"


def check_name(name: str) -> None:
    if name in (*SMALL_NETWORKS, ALEXNET):
        return
    architecture, tag = split_model_name_tag(name)
    if not is_model(architecture):
        known = [*SMALL_NETWORKS, ALEXNET, *(list_pretrained() if tag else list_models())]
        raise UserError(f"unknown model '{name}'. {suggest(name, known)} `timm.list_models()` gives timm's names.")
    if tag and name not in (tagged := list_pretrained(f"{architecture}.*")):
        raise UserError(f"unknown model '{name}'. {suggest(name, tagged or [architecture])}")


def _other_weights(name: str) -> str:
    others = [other for other in list_pretrained(f"{split_model_name_tag(name)[0]}.*") if other != name]
    return f" Other weights for this architecture: {', '.join(sorted(others)[:4])}." if others else ""


def _read_weights(path: Path, key: str) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(f"{key} must be true, false or a weights file, and {path.absolute()} is not a file.")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{key}={path} is not a safetensors file ({first_line(error)}). Pickles such as .pt and .pth can run "
            "code and are not read: save the state dict with safetensors.torch.save_file."
        ) from None


def _check_covers(weights: dict[str, Tensor], network: nn.Module) -> None:
    """timm loads a model without its classifier leniently, and would accept a file that holds none of its weights."""
    missing = [name for name in network.state_dict() if name not in weights and "num_batches_tracked" not in name]
    if missing:
        raise ValueError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}.")


def _alexnet(download: bool) -> Backbone:
    network = torchvision.models.alexnet(weights="IMAGENET1K_V1" if download else None)
    network.classifier[6] = nn.Identity()
    stages = ["features.2", "features.5", "features.7", "features.9", "features.12", "classifier.2", "classifier.5"]
    return Backbone(network, "classifier.6", ["features.2", "features.5", "features.8"], stages)


def _timm(name: str, download: bool, weights: dict[str, Tensor] | None, image_size: Size) -> Backbone:
    options: dict[str, Any] = {}
    if has_fixed_input(name):
        options["img_size"] = image_size if isinstance(image_size, int) else as_shape(image_size)
    if weights is not None:  # through timm, which resizes position embeddings
        overlay = {"state_dict": dict(weights), "custom_load": False, "source": ""}
        # timm drops the file's head only if it expects one, and DINOv2 is published without.
        options["pretrained_cfg_overlay"] = overlay | {"num_classes": 1000}
    elif repository := open_clip_repository(name):
        options["pretrained_cfg_overlay"] = {"hf_hub_id": repository, "hf_hub_filename": "open_clip_model.safetensors"}
    network: Any = timm.create_model(name, pretrained=download or weights is not None, num_classes=0, **options)
    card = network.pretrained_cfg
    card.pop("state_dict", None)
    head = card["classifier"] or "head"
    head_name = head if isinstance(head, str) else head[0]
    described = getattr(network, "feature_info", [])
    stages = list(getattr(described, "info", described))
    return Backbone(network, head_name, _quarters(stages), _modules(stages), card["mean"], card["std"])


def _quarters(stages: list[dict[str, Any]]) -> list[str]:
    """The three stages before the last, or the blocks that end a quarter of a transformer with one stage."""
    if len({stage["reduction"] for stage in stages}) == 1:
        chosen = [stages[end - 1] for quarter in (1, 2, 3) if (end := len(stages) * quarter // 4)]
    else:
        chosen = stages[-4:-1]
    return _modules(chosen)


def _modules(stages: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(str(stage["module"]) for stage in stages))
