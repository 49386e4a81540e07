"""Two backbones of one kind side by side, whose features are joined. mDSDI's model is such a pair."""

import torch
from torch import Tensor, nn

from fastdg.config.schema import Size
from fastdg.models.backbones import Backbone, create_backbone


class Pair(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second
        self.output_fmt = getattr(first, "output_fmt", "")

    def forward(self, images: Tensor) -> Tensor:
        second = self.second(images)  # before the first, so that SFA's noisy pass does not run it again
        return torch.cat([self.first(images), second], dim=1)


def create_pair(name: str, pretrained: bool | str, image_size: Size, key: str) -> Backbone:
    """A weights file may hold one backbone, which both then start from, or a pair."""
    first, second = (create_backbone(name, pretrained, image_size, key, part) for part in ("first.", "second."))
    quarters = [f"first.{layer}" for layer in first.quarters]
    return Backbone(Pair(first.network, second.network), first.head_name, quarters, [], first.mean, first.std)
