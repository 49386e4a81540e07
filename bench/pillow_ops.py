"""Each operation in Pillow. The baselines augment with these, and the tests hold fastdg's operations to them."""

import math
from collections.abc import Callable

import torchvision.transforms.functional as TF
from PIL import Image, ImageEnhance, ImageOps


def _affine(
    image: Image.Image, translate: tuple[int, int] = (0, 0), shear: tuple[float, float] = (0, 0)
) -> Image.Image:
    moved: Image.Image = TF.affine(image, 0, list(translate), 1, list(shear), TF.InterpolationMode.BILINEAR)
    return moved


PILLOW: dict[str, Callable[..., Image.Image]] = {
    "ShearX": lambda image, m: _affine(image, shear=(math.degrees(m), 0)),
    "ShearY": lambda image, m: _affine(image, shear=(0, math.degrees(m))),
    "TranslateX": lambda image, m: _affine(image, translate=(int(m), 0)),
    "TranslateY": lambda image, m: _affine(image, translate=(0, int(m))),
    "Rotate": lambda image, m: image.rotate(m, Image.Resampling.BILINEAR),
    "Color": lambda image, m: ImageEnhance.Color(image).enhance(1 + m),
    "Contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(1 + m),
    "Sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + m),
    "Brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(1 + m),
    "Posterize": lambda image, m: ImageOps.posterize(image, int(m)) if int(m) else Image.new("RGB", image.size),
    "Solarize": lambda image, m: ImageOps.solarize(image, m),
    "AutoContrast": lambda image, m: ImageOps.autocontrast(image),
    "Equalize": lambda image, m: ImageOps.equalize(image),
    "Gray": lambda image, m: image.convert("L").convert("RGB"),
    "Identity": lambda image, m: image,
    "Invert": lambda image, m: ImageOps.invert(image),
    "Flip": lambda image, m: ImageOps.mirror(image),
    "Hue": lambda image, m: TF.adjust_hue(image, m),
}
