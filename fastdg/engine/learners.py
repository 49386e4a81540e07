"""Builds the models that a run trains, each with its objective, optimiser and teacher."""

from dataclasses import dataclass, replace

import torch

from fastdg.config import Config
from fastdg.config.schema import ModelConfig, OptimConfig
from fastdg.data.split import Split
from fastdg.engine.gradients import GradientSum
from fastdg.engine.runtime import Runtime
from fastdg.errors import UserError
from fastdg.methods.dcaug import REWARDS, Judge, Task
from fastdg.methods.objectives import ERMObjective, Objective, SFAObjective
from fastdg.models.averaging import EMA
from fastdg.models.backbones import domain_backbone_for
from fastdg.models.classifier import Classifier
from fastdg.models.cutting import find_layer
from fastdg.models.folding import fold_frozen_bn
from fastdg.models.synced_norm import synchronize_bn
from fastdg.ranks import Ranks


@dataclass(frozen=True)
class Learner:
    model: Classifier
    objective: Objective
    optimizer: torch.optim.Optimizer
    teacher: EMA | None
    gradients: GradientSum

    def for_inference(self, averaged: bool) -> Classifier:
        """The model or its teacher, in eval mode. It follows the weights as they train."""
        if not averaged:
            return self.model.alias().eval()
        assert self.teacher is not None
        return self.teacher.model


def build_learners(config: Config, split: Split, runtime: Runtime) -> dict[Task, Learner]:
    """The classifier, and DCAug's domain classifier if the reward has one."""
    if config.dcaug.needs_domains and len(split.train) < 2:
        raise UserError(
            f"dcaug.reward={config.dcaug.reward} tells source domains apart, and there is only "
            f"'{next(iter(split.train))}'. Use method=dcaug_label or teach_dcaug, which need no domain labels."
        )
    learners: dict[Task, Learner] = {"label": _label_learner(config, split.classes, runtime)}
    if config.dcaug.needs_domains:
        learners["domain"] = _domain_learner(config, list(split.train), runtime)
    return learners


def has_teacher(config: Config, task: Task) -> bool:
    judges = REWARDS.get(config.dcaug.reward, ())
    return Judge(task, averaged=True) in judges or (task == "label" and config.teacher.final)


def _label_learner(config: Config, classes: list[str], runtime: Runtime) -> Learner:
    model = _classifier(config.model, classes, config.data.image_size, "model.pretrained", runtime.ranks)
    layer = find_layer(model, config.sfa.layer) if config.sfa.enabled else None
    fold_frozen_bn(model, keep=layer.module if layer else None)
    _place(model, runtime)
    objective: Objective = (
        SFAObjective(model, layer, config.sfa, config.seed, runtime.compile)
        if layer
        else ERMObjective(model, runtime.compile)
    )
    teacher = EMA(model, config.teacher.decay) if has_teacher(config, "label") else None
    return Learner(model, objective, _optimizer(model, config.optim), teacher, GradientSum(model, runtime.ranks))


def _domain_learner(config: Config, domains: list[str], runtime: Runtime) -> Learner:
    dcaug = config.dcaug
    settings = replace(
        config.model,
        name=domain_backbone_for(config.model.name) if dcaug.domain_model == "auto" else dcaug.domain_model,
        pretrained=bool(config.model.pretrained) if dcaug.domain_pretrained == "auto" else dcaug.domain_pretrained,
        feature_scale=None,
    )
    model = _classifier(settings, domains, config.data.image_size, "dcaug.domain_pretrained", runtime.ranks)
    fold_frozen_bn(model)
    _place(model, runtime)
    adam = OptimConfig("adam", lr=dcaug.domain_lr or config.optim.lr, weight_decay=config.optim.weight_decay)
    teacher = EMA(model, config.teacher.decay) if has_teacher(config, "domain") else None
    objective = ERMObjective(model, runtime.compile)
    return Learner(model, objective, _optimizer(model, adam), teacher, GradientSum(model, runtime.ranks))


def _classifier(config: ModelConfig, classes: list[str], image_size: int, key: str, ranks: Ranks) -> Classifier:
    """The first rank reads or downloads the weights, and sends them to the others."""
    model = Classifier(config if ranks.first else replace(config, pretrained=False), classes, image_size, key)
    ranks.copy_from_first(model.state_dict().values())
    synchronize_bn(model, ranks)
    return model


def _place(model: Classifier, runtime: Runtime) -> None:
    model.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _optimizer(model: Classifier, config: OptimConfig) -> torch.optim.Optimizer:
    groups = [
        {"params": list(model.backbone.parameters()), "lr": config.lr * config.backbone_lr_scale},
        {"params": list(model.head.parameters()), "lr": config.lr},
    ]
    if config.name != "sgd":
        kind = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
        return kind(groups, weight_decay=config.weight_decay, fused=True)
    sgd = torch.optim.SGD(groups, momentum=config.momentum, weight_decay=config.weight_decay, fused=True)
    # Fused SGD leaves these uninitialised if loss scaling skips its first step. Starting at zero is the same maths.
    for parameter in model.parameters() if config.momentum else ():
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
