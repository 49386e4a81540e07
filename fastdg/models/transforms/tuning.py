"""`model.tune`: freezes all of a backbone but the part that is to train."""

import re

from torch.nn.modules.batchnorm import _BatchNorm

from fastdg.common.errors import UserError
from fastdg.config.schema import LoRAConfig
from fastdg.models.classifier import Classifier
from fastdg.models.stages import find_stages
from fastdg.models.transforms.cutting import POOLED
from fastdg.models.transforms.lora import LoRALinear, adaptable_layers

IN_ATTENTION = re.compile(r"(^|\.)attn\.")


def tune(model: Classifier, lora: LoRAConfig) -> None:
    """Adds any adapters, and records on the model what is frozen."""
    kind, last = model.config.tuning
    if kind == "all":
        return
    if kind == "head":
        model.frozen_through = POOLED
        _freeze(model, trained=set(), lower_part=[name for name, _ in model.backbone.named_modules()])
        return

    setting = f"model.tune={model.config.tune}"
    stages = find_stages(model, setting)
    first = len(stages.ends) - (last or len(stages.ends))  # the lowest stage that trains
    if first < 0:
        raise UserError(f"{setting} asks for too many: {model.config.name} has {len(stages.ends)} blocks or stages.")
    upper = [name for name, stage in stages.of_weight.items() if stage >= first]
    if kind == "lora":
        trained = _add_adapters(model, upper, lora)
    elif kind == "attention":
        trained = _attention(upper)
    else:
        trained = set(upper)
    if not trained:
        what = "attention whose queries and values fastdg can find" if kind == "lora" else "attention"
        raise UserError(f"{setting} needs {what}, and {model.config.name} has none there. Use model.tune=last:N.")
    model.frozen_through = stages.ends[first - 1] if first else None
    _freeze(model, trained, stages.modules_through(stages.ends[first - 1]) if first else [])


def _add_adapters(model: Classifier, weights: list[str], config: LoRAConfig) -> set[str]:
    trained = set()
    for name, parts in adaptable_layers(model.backbone).items():
        if f"{name}.weight" in weights:
            model.backbone.set_submodule(name, LoRALinear(model.backbone.get_submodule(name), parts, config))  # type: ignore[arg-type]
            trained |= {f"{name}.down", f"{name}.up"}
    return trained


def _attention(weights: list[str]) -> set[str]:
    """As in the code of Touvron et al. (ECCV 2022), the position embedding trains too if the first block does."""
    attention = {name for name in weights if IN_ATTENTION.search(name)}
    if attention and "pos_embed" in weights:
        attention.add("pos_embed")
    return attention


def _freeze(model: Classifier, trained: set[str], lower_part: list[str]) -> None:
    """The lower part stays in eval mode, and so does any batch norm whose weights are frozen."""
    backbone = model.backbone
    for name, parameter in backbone.named_parameters():
        if name not in trained:
            parameter.requires_grad_(False)
    norms = {name: module for name, module in backbone.named_modules() if isinstance(module, _BatchNorm)}
    still = {name for name, norm in norms.items() if norm.affine and not norm.weight.requires_grad} | set(lower_part)
    unchanging = still | set(norms if model.config.freeze_bn else ())  # the modules whose buffers stay as they are

    frozen = [name for name, value in backbone.named_parameters(remove_duplicate=False) if not value.requires_grad]
    buffers = backbone.state_dict().keys() & dict(backbone.named_buffers()).keys()
    frozen += [name for name in buffers if name.rpartition(".")[0] in unchanging]
    model.frozen_tensors = frozenset(f"backbone.{name}" for name in frozen)
    model.frozen_modules = frozenset(f"backbone.{name}".rstrip(".") for name in still)
    model.train(model.training)
