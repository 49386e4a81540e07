"""Resizes crops of any sizes to their places on black canvases. The filter is Pillow's, which widens as it shrinks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import use_triton

Box = tuple[int, int, int, int]  # left, top, width, height

LARGEST_REDUCTION = 32  # in one call: on CUDA, `interpolate` keeps its filter in shared memory, and refuses a wide one
MARGIN = 8  # an earlier stage leaves this many pixels for each final one, so it blurs them by under 1%


def resize_crops(images: list[Tensor], boxes: list[Box], places: list[Box], canvas: tuple[int, int]) -> Tensor:
    """uint8 images [3, H, W] -> uint8 [B, 3, *canvas]"""
    for image, (left, top, width, height) in zip(images, boxes, strict=True):
        if top + height > image.shape[1] or left + width > image.shape[2]:
            raise RuntimeError("an image is smaller than its crop")
    if use_triton(check_resize, images[0].device):
        from .resize_triton import resize_crops_triton

        return resize_crops_triton(images, boxes, places, canvas)
    return resize_crops_reference(images, boxes, places, canvas)


def resize_crops_reference(
    images: list[Tensor], boxes: list[Box], places: list[Box], canvas: tuple[int, int]
) -> Tensor:
    """Unlike the kernel, this takes a few launches for each image."""
    crops = []
    for image, (left, top, width, height), (x, y, across, down) in zip(images, boxes, places, strict=True):
        crop = image[None, :, top : top + height, left : left + width].float()
        while crop.shape[2] > LARGEST_REDUCTION * down or crop.shape[3] > LARGEST_REDUCTION * across:
            pairs = zip(crop.shape[2:], (down, across), strict=True)
            sides = [min(side, max(-(-side // LARGEST_REDUCTION), MARGIN * final)) for side, final in pairs]
            crop = F.interpolate(crop, sides, mode="bilinear", antialias=True)
        crop = F.interpolate(crop, (down, across), mode="bilinear", antialias=True)
        margins = x, canvas[1] - x - across, y, canvas[0] - y - down
        crops.append(F.pad(crop, margins) if any(margins) else crop)
    return torch.cat(crops).round().to(torch.uint8)


def check_resize(device: torch.device) -> None:
    from .resize_triton import resize_crops_triton

    rng = torch.Generator().manual_seed(0)
    images = [
        torch.randint(256, (3, *sides), generator=rng, dtype=torch.uint8).to(device) for sides in [(40, 23), (5, 9)]
    ]
    arguments = images, [(2, 3, 19, 35), (1, 0, 6, 5)], [(0, 0, 11, 9), (2, 1, 8, 7)], (9, 11)
    ours, theirs = (resize(*arguments).cpu() for resize in (resize_crops_triton, resize_crops_reference))
    torch.testing.assert_close(ours.float(), theirs.float(), atol=1, rtol=0)
