"""What a classifier minimises on the images chosen for it."""

from collections.abc import Callable
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.schema import SFAConfig
from fastdg.methods.sfa import SFA
from fastdg.models.classifier import Classifier
from fastdg.models.cutting import Layer, cut

Compile = Callable[[nn.Module], Callable[..., Tensor]]


class Objective(Protocol):
    def __call__(self, images: Tensor, labels: Tensor, step: int) -> Tensor: ...


class ERMObjective:
    def __init__(self, model: Classifier, compile: Compile) -> None:
        self.forward = compile(model)

    def __call__(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        return F.cross_entropy(self.forward(images), labels)


class SFAObjective:
    """CE(clean) + γ · CE(through ẑ), SFA's equation 10, after a warm-up on the first term alone.

    The halves compile separately, so neither the end of the warm-up nor an update of Σ compiles anything again.
    """

    def __init__(self, model: Classifier, layer: Layer, config: SFAConfig, compile: Compile) -> None:
        self.config = config
        self.below, self.above = map(compile, cut(model, layer.name))
        self.above_noisy = self.above
        if model.batch_norms() and not (model.config.freeze_bn or config.noisy_updates_bn):
            untracked = model.alias()
            for norm in untracked.batch_norms():
                norm.track_running_stats = False
            self.above_noisy = compile(cut(untracked, layer.name)[1])

        power = 1 if config.sigma_is == "variance" else 2
        sigma_beta = config.sigma if config.sigma_beta is None else config.sigma_beta
        self.sfa = SFA(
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

    def __call__(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        z, *around = self.below(images)
        loss = F.cross_entropy(self.above(z, *around), labels)
        if step <= self.config.warmup:
            return loss
        return loss + self.config.gamma * F.cross_entropy(self.above_noisy(self.sfa(z, labels), *around), labels)
