"""A model that a run trains, with its objective, its add-ons, its feature noise, its optimiser and its teacher."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.config.schema import OptimConfig
from fastdg.data.split import Split
from fastdg.engine.frozen import find_cuts
from fastdg.engine.optimizers import Group, backbone_groups, build_optimizer, build_own_optimizer
from fastdg.engine.passes import Passes, Places
from fastdg.methods.algorithm import has_own_update, is_mean_over_samples, optimizers_of
from fastdg.methods.dcaug import SCORERS, Scorer, Subject
from fastdg.methods.ema import EMA
from fastdg.methods.hooks import ViewLoss
from fastdg.methods.lookup import build_addons, build_objective
from fastdg.methods.objective import Objective, Setup, overrides
from fastdg.methods.sfa import SFA, build_sfa
from fastdg.methods.step import CLASSIFIER
from fastdg.models.classifier import Classifier, domain_model_config
from fastdg.models.text_head import start_from_names
from fastdg.models.transforms.cutting import Layer, default_layers, find_layer
from fastdg.models.transforms.folding import fold_frozen_bn
from fastdg.models.transforms.narrow_groups import reorder_narrow_groups
from fastdg.models.transforms.synced_norm import synchronize_bn
from fastdg.models.transforms.tuning import tune
from fastdg.models.transforms.unstriding import unstride_narrow_convolutions
from fastdg.run.checkpoints import tensors_under
from fastdg.run.initial import check_position_grid, classifier_from_run
from fastdg.runtime.device import Runtime
from fastdg.runtime.ranks import Ranks


class Learner:
    """The classifier, whose subject is "label", or DCAug's classifier of source domains, which is always plain ERM."""

    def __init__(
        self, subject: Subject, config: Config, split: Split, runtime: Runtime, view_loss: ViewLoss | None
    ) -> None:
        self.subject, self.config, self.runtime = subject, config, runtime
        self.view_loss = view_loss if subject == "label" else None
        self.model = model = _classifier(subject, config, split, runtime.ranks)
        domains, per_domain = config.data.domains_in_step(len(split.train)), config.data.batch_per_domain
        self.setup = setup = Setup(
            model.head.in_features, len(model.classes), domains, per_domain, model, device=runtime.device
        )
        self.objective = self.new_objective()
        self.is_mean_over_samples = is_mean_over_samples(self.objective)
        self.addons = build_addons(config, setup) if subject == "label" else {}

        places = _places(subject, model, self.objective, config)
        places = places._replace(taps=[tap for addon in self.addons.values() for tap in addon.taps])
        _prepare(model, runtime, keep=[layer.module for layer in places.all_layers])
        needs_images = overrides(self.objective, "mix") or has_own_update(self.objective) or self.view_loss is not None
        self.cuts = find_cuts(model, places.changed_layers, needs_images) if config.train.share_frozen else None
        start = self.cuts.start if self.cuts else None
        apart = _own_rows_by_domain(setup, runtime.ranks) if self.objective._domains_apart else ()
        self.passes = Passes(model, runtime, places._replace(start=start), config.sfa.noisy_updates_bn, apart)

        if places.taps:
            pretrained = model.copy().eval().requires_grad_(False)
            self.pretrained_passes = Passes(pretrained, runtime, Places(taps=places.taps, start=start))

        self.sfa: SFA | None = None
        self.window = min(config.sfa.update_every, config.train.steps) * setup.domains * setup.per_domain  # SFA's rows
        if places.sfa_layer:
            self.sfa = build_sfa(config.sfa, places.sfa_layer, len(model.classes)).to(runtime.device)
            self.sfa.reserve(self.window)
        self.teacher = EMA(model, config.teacher.decay) if has_teacher(config, subject) else None

        self.linear = model.head.linear()
        self.own_optimizers = self.optimizers_for(self.objective)
        on_their_own = {parameter for own in optimizers_of(self.objective).values() for parameter in own.parameters}
        beside = [*model.head.parameters(), *(p for p in self.objective.parameters() if p not in on_their_own)]
        optim = _optim_config(subject, config)
        groups = [*backbone_groups(model, optim), Group([each for each in beside if each.requires_grad], 1.0)]
        for addon in self.addons.values():
            runtime.ranks.copy_from_first(addon.weights.state_dict().values())
            groups.append(Group(list(addon.weights.to(runtime.device).parameters()), addon.rate_scale))
        self.optimizer = build_optimizer(groups, optim)

    def new_objective(self) -> Objective:
        objective = build_objective(self.config, self.setup) if self.subject == "label" else Objective(self.setup)
        self.runtime.ranks.copy_from_first(objective.state_dict().values())
        for network in _networks(objective).values():
            _prepare(network, self.runtime)
        return objective.to(self.runtime.device)

    def optimizers_for(self, objective: Objective) -> dict[str, Optimizer]:
        networks, optim = [self.model, *_networks(objective).values()], self.config.optim
        return {name: build_own_optimizer(own, networks, optim) for name, own in optimizers_of(objective).items()}

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {CLASSIFIER: self.optimizer, **self.own_optimizers}

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]

    def update_teacher(self, images: Tensor, planned: Mapping[str, Tensor]) -> None:
        assert self.teacher is not None
        if own := [addon for addon in self.addons.values() if addon.overrides("average")]:
            with torch.no_grad(), self.runtime.autocast():
                own[0].average(self.teacher, images, planned)
        else:
            self.teacher.update()

    def for_inference(self, averaged: bool) -> Classifier:
        """The model or its teacher, in eval mode. It follows the weights as they train."""
        if not averaged:
            return self.model.alias().eval()
        assert self.teacher is not None
        return self.teacher.model

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}{name}": value for name, value in (self._weights() | self._moments()).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """In place, because a graph holds the addresses."""
        for part, module in self._modules().items():
            module.load_state_dict(_frozen_state(module) | tensors_under(f"{part}/", state))
        for part, addon in self.addons.items():
            addon.load_state_dict(tensors_under(f"{part}/", state))
        moments = self._moments()
        for name, value in state.items():
            if name.startswith(("optimizer/", "optimizers/")):
                moments[name].copy_(value)

    def _weights(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for part, module in self._modules().items():
            frozen = _frozen_names(module)
            state |= {f"{part}/{name}": value for name, value in module.state_dict().items() if name not in frozen}
        for part, addon in self.addons.items():
            state |= {f"{part}/{name}": value for name, value in addon.state_dict().items()}
        return state

    def _moments(self) -> dict[str, Tensor]:
        own = {f"optimizers/{name}": optimizer for name, optimizer in self.own_optimizers.items()}
        return {
            f"{part}/{name}/{kind}": value
            for part, optimizer in {"optimizer": self.optimizer, **own}.items()
            for name, parameter in self._parameters().items()
            for kind, value in optimizer.state.get(parameter, {}).items()
        }

    def _modules(self) -> dict[str, nn.Module]:
        teacher = self.teacher.model if self.teacher else None
        modules = {"model": self.model, "objective": self.objective, "teacher": teacher, "sfa": self.sfa}
        return {part: module for part, module in modules.items() if module is not None}

    def _parameters(self) -> dict[str, nn.Parameter]:
        parts = {"": self.model, "objective": self.objective} | {name: a.weights for name, a in self.addons.items()}
        return {name: value for part, module in parts.items() for name, value in module.named_parameters(part)}


def build_learners(
    config: Config, split: Split, runtime: Runtime, view_loss: ViewLoss | None
) -> dict[Subject, Learner]:
    if config.dcaug.needs_domains and len(split.train) < 2:
        raise UserError(
            f"dcaug.reward={config.dcaug.reward} tells source domains apart, and there is only "
            f"'{next(iter(split.train))}'. Use method=dcaug_label or teach_dcaug, which need no domain labels."
        )
    subjects: list[Subject] = ["label", "domain"] if config.dcaug.needs_domains else ["label"]
    return {subject: Learner(subject, config, split, runtime, view_loss) for subject in subjects}


def has_teacher(config: Config, subject: Subject) -> bool:
    scores = Scorer(subject, averaged=True) in SCORERS.get(config.dcaug.reward, ())
    return scores or (subject == "label" and (config.teacher.final or bool(config.hooks.loss)))


def _classifier(subject: Subject, config: Config, split: Split, ranks: Ranks) -> Classifier:
    """The first rank reads or downloads the weights, and sends them to the others."""
    if subject == "label":
        settings, classes, key = config.model, split.classes, "model.pretrained"
    else:
        settings, classes, key = domain_model_config(config), list(split.train), "dcaug.domain_pretrained"
    if not ranks.first:
        settings = replace(settings, pretrained=False, init=None, head="linear")
    if isinstance(settings.pretrained, str) and subject == "label":
        check_position_grid(settings.pretrained, key, config)
    if settings.init:
        model = classifier_from_run(config, classes)
    else:
        model = Classifier(settings, classes, config.data.image_size, key)
    if settings.head == "text":
        start_from_names(model)
    model.fit, model.multilabel = config.data.fit, config.data.multilabel and subject == "label"
    tune(model, config.lora)
    ranks.copy_from_first(model.state_dict().values())
    synchronize_bn(model, ranks)
    return model


def _prepare(model: Classifier, runtime: Runtime, keep: Collection[nn.Module] = ()) -> None:
    """Puts a network on the device, in the form that trains fastest. The outputs of `keep` stay as they are."""
    fold_frozen_bn(model, keep)
    model.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if runtime.device.type == "cpu":
        unstride_narrow_convolutions(model)
        reorder_narrow_groups(model)


def _own_rows_by_domain(setup: Setup, ranks: Ranks) -> list[int]:
    """How many of each domain's rows this rank holds. Nothing, if passing them apart would change nothing."""
    if setup.domains == 1 or not setup.has_live_norms:
        return []
    total = setup.domains * setup.per_domain
    own = [row // setup.per_domain for row in range(total)[ranks.shard(total).rows]]
    return [own.count(domain) for domain in range(setup.domains)]


def _networks(module: nn.Module) -> dict[str, Classifier]:
    """Those that it is or holds, each by the prefix of its tensors' names."""
    return {f"{name}.".lstrip("."): each for name, each in module.named_modules() if isinstance(each, Classifier)}


def _frozen_names(module: nn.Module) -> set[str]:
    return {prefix + name for prefix, network in _networks(module).items() for name in network.frozen_tensors}


def _frozen_state(module: nn.Module) -> dict[str, Tensor]:
    """What `model.tune` keeps as it is, and a checkpoint therefore leaves out."""
    frozen = _frozen_names(module)
    return {name: value for name, value in module.state_dict().items() if name in frozen} if frozen else {}


def _optim_config(subject: Subject, config: Config) -> OptimConfig:
    if subject == "label":
        return config.optim
    return OptimConfig("adam", lr=config.dcaug.domain_lr or config.optim.lr, weight_decay=config.optim.weight_decay)


def _places(subject: Subject, model: Classifier, objective: Objective, config: Config) -> Places:
    if subject == "domain":
        return Places()
    return Places(
        layers=_objective_layers(model, objective, config),
        sfa_layer=find_layer(model, config.sfa.layer) if config.sfa.enabled else None,
    )


def _objective_layers(model: Classifier, objective: Objective, config: Config) -> list[Layer]:
    key = "objective layer" if config.objective.is_own else f"{config.objective.name}.layers"
    names = default_layers(model, key) if objective.layers is None else objective.layers
    if bool(names) != overrides(objective, "at_layer"):
        raise UserError(f"{type(objective).__name__} has only one of `layers` and `at_layer`, so neither would act.")
    layers = [find_layer(model, name, key) for name in names]
    if flat := [layer.name for layer in layers if layer.pixels == 1]:
        raise UserError(f"{key} '{flat[0]}' gives a single pixel. Name earlier layers, or raise data.image_size.")
    return layers
