"""DomainBed's two MNIST sets. They are made from the four IDX files, and written once into the cache."""

import gzip
import hashlib
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastdg.common.cached_folders import cached_folder
from fastdg.common.errors import UserError, first_line
from fastdg.common.paths import cache_folder
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.parts import SplitPart

Bytes = NDArray[np.uint8]
Samples = Iterator[tuple[str, int, Image.Image]]  # the domain, the class and the image

ANGLES = (0, 15, 30, 45, 60, 75)
COLOUR_FLIPS = {"+90%": 0.1, "+80%": 0.2, "-90%": 0.9}
LABEL_FLIPS = 0.25
FOLDERS = (".", "raw", "MNIST/raw")  # torchvision saves the files in the last
MOST_BYTES = 10**9


def read_mnist(root: Path, config: DataConfig) -> Listing:
    pairs = [(read_idx(root, f"{part}-images", 3), read_idx(root, f"{part}-labels", 1)) for part in ("train", "t10k")]
    if any(own.shape != (len(labels), 28, 28) or (labels > 9).any() for own, labels in pairs):
        raise UserError(f"the files in {root} do not give a digit's label to each image of 28 × 28. Fetch them again.")
    images, digits = map(np.concatenate, zip(*pairs, strict=True))

    def write(folder: Path) -> None:
        rng = np.random.default_rng(0)
        order, make = rng.permutation(len(digits)), _rotated if config.layout == "rotated_mnist" else _coloured
        with tracked(f"making {config.layout}", len(digits), "images") as advance:
            for number, (domain, label, image) in zip(order, make(images[order], digits[order], rng), strict=True):
                (folder / domain / str(label)).mkdir(parents=True, exist_ok=True)
                image.save(folder / domain / str(label) / f"{number:05}.png")
                advance(1)

    digest = hashlib.sha256(images.tobytes() + digits.tobytes()).hexdigest()[:16]
    listing = Listing(cached_folder(cache_folder() / config.layout / digest, write), config.layout, config)
    listing.containers = [root]
    listing.watched += [file for folder in FOLDERS for file in (root / folder).glob("*-ubyte*")]
    for folder in listing.root.glob("*/*"):
        domain, label = folder.parts[-2:]
        listing.paths[domain, label, SplitPart.NONE] = [f"{domain}/{label}/{file.name}" for file in folder.iterdir()]
    return listing


def _rotated(images: Bytes, digits: Bytes, _: np.random.Generator) -> Samples:
    """Bicubically, as for DomainBed's published figures. Its later code is bilinear."""
    for number, (image, digit) in enumerate(zip(images, digits, strict=True)):
        angle = ANGLES[number % len(ANGLES)]
        yield str(angle), digit, Image.fromarray(image).rotate(angle, Image.Resampling.BICUBIC)


def _coloured(images: Bytes, digits: Bytes, rng: np.random.Generator) -> Samples:
    """The colour tells more of the label than the digit does, but in the last domain it tells the opposite."""
    for number, (image, digit) in enumerate(zip(images, digits, strict=True)):
        domain = list(COLOUR_FLIPS)[number % len(COLOUR_FLIPS)]
        label = int((digit < 5) != (rng.random() < LABEL_FLIPS))
        coloured = np.zeros((*image.shape, 3), np.uint8)
        coloured[..., label ^ (rng.random() < COLOUR_FLIPS[domain])] = image
        yield domain, label, Image.fromarray(coloured)


def read_idx(root: Path, name: str, dimensions: int) -> Bytes:
    """Some mirrors write a dot before idx, and a browser may unpack a file without renaming it."""
    found = (path for folder in FOLDERS for path in sorted((root / folder).glob(f"{name}?idx?-ubyte*")))
    if not (path := next(filter(Path.is_file, found), None)):
        raise UserError(
            f"no data: {root} has no {name}-idx{dimensions}-ubyte, gzipped or not. "
            "Set data.root to the folder of MNIST's four files."
        )
    try:
        with path.open("rb") as file:
            content = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(MOST_BYTES)
        kind, *shape = np.frombuffer(content, ">u4", 1 + dimensions).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        if kind != 0x800 + dimensions or len(values) != math.prod(shape):
            raise ValueError("its header does not describe its contents")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}. Fetch it again.") from None
    return values.reshape(shape)
