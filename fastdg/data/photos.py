"""Made-up pictures that cost as much to decode as photographs do, for measuring speed."""

import numpy as np
from PIL import Image


def photo(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """Detail at every scale, as in a photograph: at PACS's size and quality it makes a file of PACS's 23 kB."""
    pixels = np.full((height, width, 3), 128.0)
    for scale, contrast, channels in [(64, 40, 3), (16, 22, 3), (4, 12, 1), (1, 5, 1)]:
        grain = rng.normal(128, contrast, (height // scale + 1, width // scale + 1, channels)).clip(0, 255)
        layer = Image.fromarray(grain.astype(np.uint8).repeat(3 // channels, axis=2))
        pixels += np.asarray(layer.resize((width, height), Image.Resampling.BICUBIC)) - 128.0
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
