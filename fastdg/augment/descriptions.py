"""Three plain descriptions of a small image. A backbone's features would not do: it has learnt to ignore a flip."""

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 32
OF_SHAPE = 2  # the first descriptions, which take no account of colour or brightness


def describe(images: Tensor) -> list[Tensor]:
    """Of uint8 images [N, 3, SIDE, SIDE]. Each row has length 1."""
    return [F.normalize(each(images.float())) for each in (_outline, _layout, _colours)]


def _outline(images: Tensor) -> Tensor:
    """How much edge there is in each of six directions, on a coarse grid. Light on dark is as dark on light."""
    across, down = images[:, :, 1:-1, 2:] - images[:, :, 1:-1, :-2], images[:, :, 2:, 1:-1] - images[:, :, :-2, 1:-1]
    along = (across.square() - down.square()).sum(dim=1, keepdim=True)
    diagonal = 2 * (across * down).sum(dim=1, keepdim=True)
    energy, doubled = torch.hypot(along, diagonal).clamp(min=1), torch.arange(6)[:, None, None] * torch.pi / 3
    agreement = ((along * doubled.cos() + diagonal * doubled.sin()) / energy).relu()
    return _centred(F.avg_pool2d(agreement**3 * energy.sqrt(), 10, 5))


def _layout(images: Tensor) -> Tensor:
    """Where it is light, and where dark."""
    return _centred(F.avg_pool2d(images.mean(dim=1, keepdim=True), 4, 2))


def _colours(images: Tensor) -> Tensor:
    """How much there is of each of 125 colours, wherever it is."""
    levels = F.avg_pool2d(images, 2).flatten(2)[..., None] * (4 / 255)
    red, green, blue = (1 - (levels - torch.arange(5)).abs()).relu().unbind(1)
    return ((red[..., None] * green[:, :, None]).flatten(2).mT @ blue).flatten(1).sqrt()


def _centred(maps: Tensor) -> Tensor:
    return maps.flatten(1) - maps.flatten(1).mean(dim=1, keepdim=True)
