"""The three search spaces: each operation's magnitudes, from the mildest to the strongest."""

from collections.abc import Iterable
from dataclasses import dataclass

from fastdg.config.schema import Size, as_shape

STEPS = 31


@dataclass(frozen=True)
class Range:
    start: float = 0
    stop: float = 0
    signed: bool = False  # half of the draws are negated
    whole: bool = False  # a step is rounded to the nearest whole number

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest magnitude and the highest."""
        return (-self.stop, self.stop) if self.signed else (min(self.start, self.stop), max(self.start, self.stop))

    def at(self, share: float, negate: bool) -> float:
        magnitude = self.start + share * (self.stop - self.start)
        magnitude = round(magnitude) if self.whole else magnitude
        return -magnitude if self.signed and negate else magnitude


def _space(shear: float, translate: list[float], rotate: float, enhance: float, posterize: Range) -> dict[str, Range]:
    return {
        **dict.fromkeys(("ShearX", "ShearY"), Range(0, shear, signed=True)),
        "TranslateX": Range(0, translate[1], signed=True),
        "TranslateY": Range(0, translate[0], signed=True),
        "Rotate": Range(0, rotate, signed=True),
        **dict.fromkeys(("Color", "Contrast", "Sharpness", "Brightness"), Range(0, enhance, signed=True)),
        "Posterize": posterize,
        "Solarize": Range(255, 0),
        **dict.fromkeys(("AutoContrast", "Equalize", "Gray"), Range()),
    }


def search_space(name: str, size: Size, own: Iterable[str] = ()) -> dict[str, Range]:
    """`size` is the image's, which the translations follow. A user's `own` operations go from 0 to 1."""
    sides, identity = as_shape(size), {"Identity": Range()}
    spaces = {
        "default": _space(0.3, [0.45 * side for side in sides], 30, 0.9, Range(8, 4, whole=True)) | identity,
        "wide": _space(0.99, [32 * side / 224 for side in sides], 135, 0.99, Range(8, 2, whole=True)) | identity,
        "wider": _space(1, list(sides), 135, 10, Range(0, 8)) | {"Brightness": Range(-1, 10)},
    }
    return spaces[name] | dict.fromkeys(own, Range(0, 1))
