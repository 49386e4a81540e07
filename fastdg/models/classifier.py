"""A backbone with its normalisation and a linear head: images in, logits out."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastdg.common.errors import UserError, first_line
from fastdg.config.schema import Config, ModelConfig, Size, as_shape
from fastdg.models.backbones import create_backbone, domain_backbone_for
from fastdg.models.pair import create_pair
from fastdg.models.task import Task, task_for
from fastdg.runtime.checks import trial_images

Hidden = Sequence[int | str]  # the layers before a head's last: a linear one's width, or an activation's name
ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "gelu": nn.GELU}


class Normalize(nn.Module):
    """Takes uint8 images, or floats from 0 to 1. With `per_image`, each channel's own mean and deviation are used."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], per_image: bool = False) -> None:
        super().__init__()
        self.per_image = per_image
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        unit, mean, std = images if images.is_floating_point() else images / 255, self.mean, self.std
        if self.per_image:
            variance, mean = torch.var_mean(unit, dim=(2, 3), keepdim=True)
            std = torch.where(variance > 1e-12, variance, 1).sqrt()  # a flat channel becomes 0
        normalized = (unit - mean) / std
        return normalized.contiguous(memory_format=torch.channels_last)  # last: three channels do not fill a vector


class Head(nn.Linear):
    """Always in fp32: it costs next to nothing, and DCAug compares small differences between losses."""

    def __init__(
        self, features: int, classes: int, dropout: float, feature_scale: float | None, hidden: Hidden = ()
    ) -> None:
        pooled, layers = features, []
        for layer in hidden:
            layers.append(ACTIVATIONS[layer]() if isinstance(layer, str) else nn.Linear(features, layer))
            features = features if isinstance(layer, str) else layer
        super().__init__(features, classes)
        self.dropout, self.feature_scale = dropout, feature_scale
        self.pooled, self.layout, self.hidden = pooled, list(hidden), nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(self.prepare(features), self.weight, self.bias)

    def prepare(self, features: Tensor) -> Tensor:
        """The pooled feature, as the linear layer sees it."""
        features = features.to(self.weight.dtype)
        if self.feature_scale is not None:
            features = self.feature_scale * F.normalize(features, dim=1)
        features = F.dropout(features, self.dropout, self.training)
        for layer in self.hidden:
            features = layer(features)
        return features

    def linear(self) -> nn.Linear:
        """The linear layer alone, around the very same weights."""
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = self.weight, self.bias
        return layer


class Classifier(nn.Module):
    fit = "squash"  # the data.fit that it is trained with
    multilabel = False  # and the data.multilabel
    frozen_tensors: frozenset[str] = frozenset()  # the names of those that `model.tune` keeps as they are
    frozen_modules: frozenset[str] = frozenset()  # and of the modules that it keeps in eval mode
    frozen_through: str | None = None  # the last stage of the frozen lower part, or POOLED if that is the backbone

    def __init__(
        self, config: ModelConfig, classes: list[str], image_size: Size, key: str = "model.pretrained"
    ) -> None:
        super().__init__()
        create = create_pair if config.backbones == 2 else create_backbone
        backbone = create(config.name, config.pretrained, image_size, key)
        self.config, self.classes, self.image_size = config, classes, image_size
        self.head_name, self.quarters, self.stages = backbone.head_name, backbone.quarters, backbone.stages
        self.normalize = Normalize(backbone.mean, backbone.std, config.standardize)
        self.backbone = backbone.network
        try:
            with torch.no_grad():
                features = self.backbone.eval()(self.dummy_input())
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{config.name} cannot take data.image_size={image_size}: {first_line(error)}.") from None
        self.head = Head(features.shape[1], len(classes), config.dropout, config.feature_scale)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits

    def features(self, images: Tensor) -> Tensor:
        pooled: Tensor = self.backbone(self.normalize(images))
        return pooled

    @property
    def task(self) -> Task:
        return task_for(self.multilabel)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_bn:
            for norm in self.batch_norms():
                norm.training = False
        for name, module in self.named_modules():
            if name in self.frozen_modules:
                module.training = False
        return self

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def batch_norms(self) -> list[_BatchNorm]:
        return [module for module in self.modules() if isinstance(module, _BatchNorm)]

    def live_norms(self) -> list[_BatchNorm]:
        """Those that take each batch's statistics, in the mode that the model is in."""
        return [norm for norm in self.batch_norms() if norm.training]

    def has_live_bn(self) -> bool:
        """Whether it has batch norm, and all of it follows each batch's statistics in training."""
        norms = {name for name, module in self.named_modules() if isinstance(module, _BatchNorm)}
        return bool(norms) and not self.config.freeze_bn and not norms & self.frozen_modules

    def dummy_input(self) -> Tensor:
        """An input for finding shapes and connections."""
        return self.normalize.mean.new_zeros(1, 3, *as_shape(self.image_size))

    def trial_input(self, count: int) -> Tensor:
        """An input for comparing two ways to run the model."""
        return trial_images(count, self.image_size).to(self.normalize.mean.device)

    def moving_state(self) -> dict[str, Tensor]:
        """The `state_dict` without what is frozen."""
        return {name: value for name, value in self.state_dict().items() if name not in self.frozen_tensors}

    def load_moving_state(self, state: Mapping[str, Tensor]) -> None:
        frozen = {name: value for name, value in self.state_dict().items() if name in self.frozen_tensors}
        self.load_state_dict({**frozen, **state})

    def copy(self) -> Self:
        """A copy with weights of its own, except that the frozen ones are shared."""
        tensors = self.state_dict(keep_vars=True)
        return copy.deepcopy(self, {id(tensors[name]): tensors[name] for name in self.frozen_tensors})

    def with_new_head(self, outputs: int) -> Self:
        """A copy for another task."""
        other = self.copy()
        other.classes = [str(number) for number in range(outputs)]
        other.head = Head(self.head.in_features, outputs, self.head.dropout, self.head.feature_scale)
        return other

    def with_state(self, state: Mapping[str, Tensor]) -> Self:
        """A copy as the model was when it had that `moving_state`."""
        earlier = self.copy()
        earlier.load_moving_state(state)
        return earlier

    def alias(self) -> Self:
        """A copy with the very same weights, so that one can stay in train mode and the other in eval mode."""
        return copy.deepcopy(self, {id(tensor): tensor for tensor in (*self.parameters(), *self.buffers())})


def domain_model_config(config: Config) -> ModelConfig:
    """Of DCAug's classifier of source domains."""
    name, pretrained = config.dcaug.domain_model, config.dcaug.domain_pretrained
    return replace(
        config.model,
        name=domain_backbone_for(config.model.name) if name == "auto" else name,
        pretrained=bool(config.model.pretrained) if pretrained == "auto" else pretrained,
        feature_scale=None,
        tune="all",
        init=None,
        backbones=1,
        head="linear",
    )
