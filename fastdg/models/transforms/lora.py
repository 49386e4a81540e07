"""LoRA (Hu et al., ICLR 2022): a frozen weight W trains as W + (α / r) · B A, where A is [r, K] and B is [K, r].

As in the paper, only an attention's queries and values are adapted.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdg.config.schema import LoRAConfig

# timm's attention classes whose `qkv` gives all the queries, then all the keys, then all the values. Others, such as
# LeViT's, interleave the three by head.
IN_THIRDS = {
    "timm.layers.attention.Attention",
    "timm.models.beit.Attention",
    "timm.models.eva.EvaAttention",
    "timm.models.swin_transformer.WindowAttention",
    "timm.models.swin_transformer_v2.WindowAttention",
}


class LoRALinear(nn.Module):
    """A linear layer whose outputs lie in equal parts, of which some have an adapter."""

    def __init__(self, layer: nn.Linear, adapted: tuple[bool, ...], config: LoRAConfig) -> None:
        super().__init__()
        self.base, self.bias = layer.weight, layer.bias
        self.adapted, self.scale = adapted, (config.alpha or config.rank) / config.rank
        pairs, bound = sum(adapted), 1 / math.sqrt(layer.in_features)  # Kaiming-uniform, as nn.Linear has it
        self.down = nn.Parameter(torch.empty(pairs * config.rank, layer.in_features).uniform_(-bound, bound))  # each A
        self.up = nn.Parameter(torch.zeros(pairs, layer.out_features // len(adapted), config.rank))  # each B

    def forward(self, x: Tensor) -> Tensor:
        """W + BA is not formed here, because its gradient would cost as much as W's own."""
        return F.linear(x, self.base, self.bias) + F.linear(F.linear(x, self.down), self._all_up())

    @property
    def weight(self) -> Tensor:
        """The merged weight. Some of timm's attention classes read it, and never call the layer."""
        return self.base + self._all_up() @ self.down

    def _all_up(self) -> Tensor:
        """[outputs, pairs × r], with each B in the rows of its part."""
        each, nothing = iter(self.up), self.up.new_zeros(self.up.shape[1], 0)
        blocks: Tensor = torch.block_diag(*(next(each) if has else nothing for has in self.adapted))
        return self.scale * blocks


def adaptable_layers(backbone: nn.Module) -> dict[str, tuple[bool, ...]]:
    """By name, the linear layers that give queries or values, and which of each one's parts do."""
    layers: dict[str, tuple[bool, ...]] = {}
    for name, module in backbone.named_modules():
        linear = {child for child, layer in module.named_children() if type(layer) is nn.Linear}
        if "qkv" in linear and f"{type(module).__module__}.{type(module).__name__}" in IN_THIRDS:
            layers[f"{name}.qkv"] = True, False, True
        elif {"q_proj", "v_proj"} <= linear:
            layers |= {f"{name}.q_proj": (True,), f"{name}.v_proj": (True,)}
    return layers


def merged_state(backbone: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` of the same backbone without adapters."""
    state = backbone.state_dict()
    for name, layer in _adapted(backbone).items():
        for part in ("base", "down", "up"):
            del state[f"{name}.{part}"]
        state[f"{name}.weight"] = layer.weight.detach()
    return state


@torch.no_grad()
def clear_adapters(backbone: nn.Module) -> dict[str, Tensor]:
    """Sets every B to zero. Returns the backbone's own tensors under their merged names, to be written to."""
    layers = _adapted(backbone)
    for layer in layers.values():
        layer.up.zero_()
    return merged_state(backbone) | {f"{name}.weight": layer.base.detach() for name, layer in layers.items()}


def _adapted(backbone: nn.Module) -> dict[str, LoRALinear]:
    return {name: module for name, module in backbone.named_modules() if isinstance(module, LoRALinear)}
