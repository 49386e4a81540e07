"""Networks of four blocks for digits. They have no published weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fastdg.config.schema import SMALL_BACKBONES


class DigitsCNN(nn.Module):
    """The SFA paper's."""

    normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(width, 64, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2))
                for width in (3, 64, 64, 64)
            )
        )

    def forward(self, images: Tensor) -> Tensor:
        return torch.flatten(self.blocks(images), 1)


class MNISTCNN(nn.Module):
    """DomainBed's. It reads one channel, which is grey, or two, which are red and green."""

    normalization = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.ReLU(inplace=True), nn.GroupNorm(8, after))
                for before, after, stride in ((channels, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1))
            )
        )

    def forward(self, images: Tensor) -> Tensor:
        read = images.mean(dim=1, keepdim=True) if self.channels == 1 else images[:, :2]
        return torch.mean(self.blocks(read), dim=(2, 3))


_MAKERS: list[Callable[[], DigitsCNN | MNISTCNN]] = [DigitsCNN, partial(MNISTCNN, 1), partial(MNISTCNN, 2)]
SMALL_NETWORKS = dict(zip(SMALL_BACKBONES, _MAKERS, strict=True))
