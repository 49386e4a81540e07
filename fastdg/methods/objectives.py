"""What a classifier minimises on the images chosen for it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.schema import SFAConfig
from fastdg.methods.split_sfa import SplitSFA
from fastdg.models.classifier import Classifier
from fastdg.models.cutting import Layer, cut
from fastdg.ranks import Share
from fastdg.timing import timed

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
Features = tuple[Tensor, ...]  # the pooled feature [B, F], then whatever else the loss needs from the backbone
MicroBatches = list[tuple[Tensor, Tensor]]  # images and labels


class Objective(Protocol):
    stateful: dict[str, nn.Module]  # what a checkpoint has to hold, beside the model

    def begin(self, parts: MicroBatches, share: Share, step: int) -> None:
        """Called once a step, before `features` and `loss` are called for each part."""

    def features(self, images: Tensor) -> Features:
        """The backbone's clean pass."""

    def loss(self, features: Features, labels: Tensor, step: int) -> Tensor:
        """The mean over the part."""


class ERMObjective:
    def __init__(self, model: Classifier, compile: Compile) -> None:
        self.backbone, self.head = compile(model.features), model.head
        self.stateful: dict[str, nn.Module] = {}

    def begin(self, parts: MicroBatches, share: Share, step: int) -> None:
        pass

    def features(self, images: Tensor) -> Features:
        return (self.backbone(images),)

    def loss(self, features: Features, labels: Tensor, step: int) -> Tensor:
        return F.cross_entropy(self.head(features[0]), labels)


class SFAObjective:
    """CE(clean) + γ · CE(through ẑ), SFA's equation 10, after a warm-up on the first term alone.

    The halves compile separately, so neither the end of the warm-up nor an update of Σ compiles anything again.
    """

    def __init__(self, model: Classifier, layer: Layer, config: SFAConfig, seed: int, compile: Compile) -> None:
        self.config, self.seed, self.head = config, seed, model.head
        self.below, self.above = map(compile, cut(model, layer.name))
        self.above_noisy = self.above
        if model.batch_norms() and not (model.config.freeze_bn or config.noisy_updates_bn):
            untracked = model.alias()
            for norm in untracked.batch_norms():
                norm.track_running_stats = False
            self.above_noisy = compile(cut(untracked, layer.name)[1])

        power = 1 if config.sigma_is == "variance" else 2
        sigma_beta = config.sigma if config.sigma_beta is None else config.sigma_beta
        self.sfa = SplitSFA(
            layer.channels,
            len(model.classes),
            sigma=config.sigma**power if config.alpha else 0,
            sigma_beta=sigma_beta**power if config.beta else 0,
            adaptive=config.adaptive,
            update_every=config.update_every,
            discount=config.discount,
            distribution=config.distribution,
            covariance_of=config.covariance_of,
            channel_dim=layer.channel_dim,
        ).to(model.head.weight.device)
        self.stateful: dict[str, nn.Module] = {"sfa": self.sfa}

    def begin(self, parts: MicroBatches, share: Share, step: int) -> None:
        if step <= self.config.warmup:
            return
        self.sfa.begin(torch.cat([labels for _, labels in parts]), share, self.seed, step)
        for images, labels in parts if len(parts) > 1 and self.sfa.updates_now else ():
            with timed("forward"):
                z = self.below(images)[0].detach()  # under no_grad, `below` would compile a second time
            self.sfa(z, labels)

    def features(self, images: Tensor) -> Features:
        z, *around = self.below(images)
        return self.above(z, *around), z, *around

    def loss(self, features: Features, labels: Tensor, step: int) -> Tensor:
        clean, z, *around = features
        loss = F.cross_entropy(self.head(clean), labels)
        if step <= self.config.warmup:
            return loss
        z_hat = self.sfa(z, labels)
        with timed("forward"):
            noisy = self.above_noisy(z_hat, *around)
        return loss + self.config.gamma * F.cross_entropy(self.head(noisy), labels)
