"""The networks with which DDAIG and L2A-OT make a learned view. Both take images from 0 to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        changed: Tensor = x + super().forward(x)  # type: ignore[no-untyped-call]
        return changed


class Perturbation(nn.Module):
    """DDAIG's. It works at full resolution, and gives values from −1 to 1."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def convolution(channels: int, side: int = 3) -> list[nn.Module]:
            layer = nn.Conv2d(channels, width, side, padding=side // 2, padding_mode="reflect", bias=False)
            return [layer, nn.InstanceNorm2d(width)]

        blocks = [Residual(*convolution(width), nn.ReLU(), *convolution(width)) for _ in range(3)]
        self.local = nn.Sequential(*convolution(3), nn.ReLU(), *blocks)
        self.joined = nn.Sequential(*convolution(2 * width, side=1), nn.ReLU(), nn.Conv2d(width, 3, 1), nn.Tanh())
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.02 if name.endswith("weight") else 0)

    def forward(self, images: Tensor) -> Tensor:
        local = self.local(images)
        context = local.mean(dim=(2, 3), keepdim=True).expand_as(local)
        perturbation: Tensor = self.joined(torch.cat([local, context], dim=1))
        return perturbation


class Translator(nn.Module):
    """L2A-OT's, after StarGAN (Choi et al., CVPR 2018). It redraws an image in the domain that a one-hot code names."""

    def __init__(self, width: int, codes: int) -> None:
        super().__init__()

        def normalized(kind: type[nn.Conv2d | nn.ConvTranspose2d], before: int, after: int, side: int) -> nn.Module:
            # Zero padding: instance norm would remove the code, which is the same at every pixel, without the border.
            layer = kind(before, after, side, stride=2 if side == 4 else 1, padding=(side - 1) // 2, bias=False)
            return nn.Sequential(layer, nn.InstanceNorm2d(after, affine=True))

        down, up, inner = nn.Conv2d, nn.ConvTranspose2d, 4 * width
        blocks = [
            Residual(normalized(down, inner, inner, 3), nn.ReLU(), normalized(down, inner, inner, 3)) for _ in range(2)
        ]
        self.layers = nn.Sequential(
            *(normalized(down, 3 + codes, width, 7), nn.ReLU()),
            *(normalized(down, width, 2 * width, 4), nn.ReLU(), normalized(down, 2 * width, inner, 4), nn.ReLU()),
            *blocks,
            *(normalized(up, inner, 2 * width, 4), nn.ReLU(), normalized(up, 2 * width, width, 4), nn.ReLU()),
            *(nn.Conv2d(width, 3, 7, padding=3, bias=False), nn.Tanh()),
        )

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        height, width = images.shape[2:]
        planes = torch.cat([2 * images - 1, codes[:, :, None, None].expand(-1, -1, height, width)], dim=1)
        drawn: Tensor = self.layers(F.pad(planes, (0, -width % 4, 0, -height % 4)))  # it halves the sides twice
        return (drawn[:, :, :height, :width] + 1) / 2
