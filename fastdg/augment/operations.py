"""The operations, with Pillow's meaning on 8-bit images.

Each function maps uint8 images [B, 3, H, W] and float parameters [B, 6] to uint8 images. The five geometric
operations share `warp`, whose parameters are an affine matrix. The others read a magnitude from the first column.
"""

import math
from collections.abc import Callable

import kornia.color
import kornia.enhance
import kornia.geometry.transform
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Function = Callable[[Tensor, Tensor], Tensor]


def _unit(images: Tensor) -> Tensor:
    return images / 255


def _nearest(unit: Tensor) -> Tensor:
    return (unit * 255).round().to(torch.uint8)


def _truncate(levels: Tensor) -> Tensor:
    """Pillow rounds down. The margin keeps a whole number that came out as 2.99999 from losing a level."""
    return (levels + 0.01).clamp(0, 255).to(torch.uint8)


def _enhance(images: Tensor, degenerate: Tensor, parameters: Tensor) -> Tensor:
    """Pillow's ImageEnhance with factor 1 + m.

    Kornia's one-call versions do not round the degenerate image, and a factor of 11 magnifies that difference.
    """
    degenerate = degenerate.float()
    return _truncate(degenerate + (1 + parameters[:, 0, None, None, None]) * (images - degenerate))


def brightness(images: Tensor, parameters: Tensor) -> Tensor:
    return _truncate(255 * kornia.enhance.adjust_brightness_accumulative(_unit(images), 1 + parameters[:, 0]))


def contrast(images: Tensor, parameters: Tensor) -> Tensor:
    mean = kornia.color.rgb_to_grayscale(images).float().mean(dim=(1, 2, 3), keepdim=True)
    return _enhance(images, (mean + 0.5).floor(), parameters)


def sharpness(images: Tensor, parameters: Tensor) -> Tensor:
    if min(images.shape[2:]) < 3:  # all border, which Pillow leaves as it is
        return images
    return _enhance(images, _nearest(kornia.enhance.sharpness(_unit(images), 0.0)), parameters)


def hue(images: Tensor, parameters: Tensor) -> Tensor:
    """m is a share of the colour circle. Kornia's `adjust_hue`, level for level, without its slow trip through HSV."""
    r, g, b = images.float().split(1, dim=1)
    most = torch.maximum(torch.maximum(r, g), b)
    chroma = most - torch.minimum(torch.minimum(r, g), b)
    angle = torch.where(most == r, g - b, torch.where(most == g, b - r + 2 * chroma, r - g + 4 * chroma))
    # In sixths of the circle, on which red, green and blue lie at 0, 2 and 4.
    shift = 6 * parameters[:, :1] - torch.arange(0, 6, 2, device=images.device)
    away = angle / chroma.clamp(min=1) + shift[:, :, None, None]
    away = (away - 6 * (away / 6).round()).abs()
    return (most - chroma * (away - 1).clamp(0, 1)).round().to(torch.uint8)


def posterize(images: Tensor, parameters: Tensor) -> Tensor:
    return _nearest(kornia.enhance.posterize(_unit(images), parameters[:, 0].clamp(0, 8).long()))


def solarize(images: Tensor, parameters: Tensor) -> Tensor:
    # Halfway between two levels, rounding cannot move a pixel across the threshold.
    return _nearest(kornia.enhance.solarize(_unit(images), (parameters[:, 0].ceil() - 0.5) / 255))


def autocontrast(images: Tensor, parameters: Tensor) -> Tensor:
    constant = images.amin(dim=(2, 3), keepdim=True) == images.amax(dim=(2, 3), keepdim=True)
    return torch.where(constant, images, _truncate(kornia.enhance.normalize_min_max(images.float(), 0.0, 255.0)))


def warp(images: Tensor, parameters: Tensor) -> Tensor:
    """The parameters take an output pixel to its source, both measured from the image's centre."""
    height, width = images.shape[2:]
    x = torch.arange(width, device=images.device) - (width - 1) / 2
    y = torch.arange(height, device=images.device)[:, None] - (height - 1) / 2
    a, b, c, d, e, f = parameters[:, :, None, None].unbind(1)
    from_x, from_y = a * x + b * y + c, d * x + e * y + f
    # Pillow does not blend with the fill: it repeats the border, and blacks out what falls outside.
    inside = (from_x >= -width / 2) & (from_x < width / 2) & (from_y >= -height / 2) & (from_y < height / 2)
    # Normalised here: Kornia would do it with a copy from the host, which waits for the device.
    grid = from_x * (2 / width), from_y * (2 / height)
    warped = kornia.geometry.transform.remap(
        images.float(), *grid, padding_mode="border", align_corners=False, normalized_coordinates=True
    )
    return _truncate(warped) * inside[:, None]


MATRICES: dict[str, Callable[[float], tuple[float, ...]]] = {
    "ShearX": lambda m: (1, math.tan(m), 0, 0, 1, 0),
    "ShearY": lambda m: (1, 0, 0, math.tan(m), 1, 0),
    "TranslateX": lambda m: (1, 0, -int(m), 0, 1, 0),
    "TranslateY": lambda m: (1, 0, 0, 0, 1, -int(m)),
    "Rotate": lambda m: (math.cos(r := math.radians(m)), -math.sin(r), 0, math.sin(r), math.cos(r), 0),
}

FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(MATRICES, warp),
    "Color": lambda images, parameters: _enhance(images, kornia.color.rgb_to_grayscale(images), parameters),
    "Contrast": contrast,
    "Sharpness": sharpness,
    "Brightness": brightness,
    "Posterize": posterize,
    "Solarize": solarize,
    "AutoContrast": autocontrast,
    "Equalize": lambda images, _: _nearest(kornia.enhance.equalize(_unit(images))),
    "Gray": lambda images, _: kornia.color.rgb_to_grayscale(images).expand_as(images),
    "Identity": lambda images, _: images,
    "Invert": lambda images, _: 255 - images,
    "Flip": lambda images, _: kornia.geometry.transform.hflip(images),
    "Hue": hue,
}

OPERATIONS = tuple(FUNCTIONS)


def encode(ops: list[str], magnitudes: NDArray[np.float64]) -> NDArray[np.float32]:
    """The parameters [B, 6] for each sample's operation and magnitude."""
    parameters = np.zeros((len(ops), 6), np.float32)
    parameters[:, 0] = magnitudes
    if not MATRICES.keys().isdisjoint(ops):
        rows = [row for row, op in enumerate(ops) if op in MATRICES]
        values = magnitudes.tolist()
        parameters[rows] = [MATRICES[ops[row]](values[row]) for row in rows]
    return parameters
