"""A learner's optimiser, and its rate at each step."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fastdg.common.errors import UserError, suggest
from fastdg.config.checks import checked
from fastdg.config.schema import OptimConfig
from fastdg.methods.algorithm import OwnOptimizer
from fastdg.models.classifier import Classifier
from fastdg.models.stages import find_stages

OWN_KEYS = ("name", "lr", "weight_decay", "momentum", "beta1", "beta2", "backbone_lr_scale", "layer_decay")


class Group(NamedTuple):
    parameters: list[nn.Parameter]
    rate_scale: float  # times optim.lr


def backbone_groups(model: Classifier, config: OptimConfig) -> list[Group]:
    """What trains of the backbone. With `layer_decay`, each stage has that share of the rate of the one above it."""
    named = model.backbone.named_parameters()
    trained = {name: parameter for name, parameter in named if f"backbone.{name}" not in model.frozen_tensors}
    if config.layer_decay == 1 or not trained:
        return [Group(list(trained.values()), config.backbone_lr_scale)]
    stages = find_stages(model, "optim.layer_decay")
    return [
        Group(
            [parameter for name, parameter in trained.items() if stages.of_weight[name] == stage],
            config.backbone_lr_scale * config.layer_decay ** (len(stages.ends) - stage),
        )
        for stage in range(len(stages.ends) + 1)
    ]


def build_own_optimizer(own: OwnOptimizer, networks: list[Classifier], config: OptimConfig) -> Optimizer:
    """An algorithm's. A backbone's weights have the same share of the rate as they do in the run's optimiser."""
    if unknown := [key for key in own.keys if key not in OWN_KEYS]:
        raise UserError(f"an algorithm's optimiser has no key '{unknown[0]}'. {suggest(unknown[0], OWN_KEYS)}")
    config = replace(config, **{key: checked(f"optim.{key}", value) for key, value in own.keys.items()})
    groups = [group for network in networks for group in backbone_groups(network, config)]
    scales = {parameter: group.rate_scale for group in groups for parameter in group.parameters}
    by_scale = defaultdict(list)
    for parameter in own.parameters:
        by_scale[scales.get(parameter, 1.0)].append(parameter)
    return build_optimizer([Group(parameters, scale) for scale, parameters in by_scale.items()], config)


def build_optimizer(parts: list[Group], config: OptimConfig) -> Optimizer:
    rates = [(parameters, config.lr * scale) for parameters, scale in parts if parameters]
    groups = [{"params": parameters, "lr": rate, "initial_lr": rate} for parameters, rate in rates]
    optimizer: Optimizer
    if config.name == "sgd":
        optimizer = SGD(groups, momentum=config.momentum, weight_decay=config.weight_decay, fused=True)
        moments = ["momentum_buffer"] if config.momentum else []
    else:
        kind = Adam if config.name == "adam" else AdamW
        betas = config.beta1, config.beta2
        optimizer = kind(groups, betas=betas, weight_decay=config.weight_decay, fused=True, capturable=True)
        optimizer._warned_capturable_if_run_uncaptured = True  # fused, it is no slower outside a graph
        moments = ["exp_avg", "exp_avg_sq"]

    # torch would make the state in the first step, and a graph would repeat that. Zeros give the same maths.
    for parameter in chain.from_iterable(part.parameters for part in parts):
        optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
        if config.name != "sgd":
            optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer


def rate_factor(config: OptimConfig, step: int, steps: int) -> float:
    """A function of the step, so that a checkpoint needs no scheduler."""
    if step <= config.warmup:
        return step / config.warmup
    if config.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - 1 - config.warmup) / max(1, steps - config.warmup))) / 2
    if config.schedule == "step":
        return config.step_factor ** ((step - 1) // config.step_size)
    return 1.0


def set_rates(groups: list[dict[str, Any]], rates: Tensor) -> None:
    """On the device, where a replayed graph reads each step's own."""
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate


def restart(optimizer: Optimizer) -> None:
    if values := [value for moments in optimizer.state.values() for value in moments.values()]:
        torch._foreach_zero_(values)
