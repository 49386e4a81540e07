"""A 3 × 3 convolution with a quarter of the multiplications: Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, CVPR 2016).

    y = Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A

Each tile x of 6 × 6 pixels gives 4 × 4 of the output. Summed over the channels, its products are 36 matrix products.
cuDNN has the same algorithm for fp32. Here it is for a CPU's training passes, and is off by about 1e-6.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

OUT, IN = 4, 6  # a tile's sides
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. They round less than 0, ±1 and ±2 do
TILES_AT_ONCE = 192  # enough rows for a fast product, and few enough to stay in the cache
TILES_PER_CHANNEL = 0.5  # with fewer, the transformed weight costs more time and memory than is saved
FEWEST_CHANNELS = 64  # with fewer, transforming the tiles costs more than is saved


def _evaluation(terms: int) -> Tensor:
    """Takes a polynomial's coefficients to its values at the points."""
    points = torch.tensor(POINTS, dtype=torch.float64)
    return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms)[-1:]])


# Each works on a flat tile, along both its sides.
A, G, B = (
    torch.kron(each, each).float()
    for each in (_evaluation(OUT), _evaluation(3), _evaluation(IN).inverse().contiguous())
)


def saves_time(weight: Tensor, shape: Sequence[int], *geometry: Sequence[int]) -> bool:
    """`shape` is the input's, and `geometry` the stride and the padding."""
    if weight.shape[1:] != (shape[1], 3, 3) or any(tuple(sides) != (1, 1) for sides in geometry):
        return False
    tiles = math.prod(_grid(shape))
    channels = min(weight.shape[:2])
    is_large = FEWEST_CHANNELS <= channels <= shape[0] * tiles / TILES_PER_CHANNEL
    return is_large and shape[2] * shape[3] >= 0.75 * tiles * OUT**2  # a small image's tiles are largely padding


def transformed(weight: Tensor) -> Tensor:
    """[36, outputs, inputs]"""
    return (G @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(IN**2, *weight.shape[:2])


def forward(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """With a stride and a padding of 1. The weights are `transformed`."""
    y = torch.empty((len(x), weights.shape[1], *x.shape[2:]), memory_format=torch.channels_last)
    for images, result in _in_parts(x, y):
        tiles = _each(A.T, (_spectra(images) @ weights.mT).transpose(0, 1))
        pixels = tiles.view(len(images), *_grid(x.shape), OUT, OUT, -1).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        torch.add(pixels[:, : x.shape[2], : x.shape[3]], bias, out=result)
    return y


def backward(gradient: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the 3 × 3 weight and the bias. They are the same three steps, transposed."""
    of_input = torch.empty_like(x, memory_format=torch.channels_last)
    of_weights, of_bias = torch.zeros_like(weights), x.new_zeros(weights.shape[1])
    for images, given, result in _in_parts(x, gradient, of_input):
        of_products = _each(A, _tiles(given, OUT, 0)).transpose(0, 1)
        of_bias += given.sum(dim=(0, 1, 2))
        of_weights.baddbmm_(of_products.mT, _spectra(images))
        of_tiles = _each(B, (of_products @ weights).transpose(0, 1))
        sums = _overlapped(of_tiles.view(len(images), *_grid(x.shape), IN, IN, -1).transpose(2, 3))
        result.copy_(sums[:, 1 : 1 + x.shape[2], 1 : 1 + x.shape[3]])
    return of_input, (G.T @ of_weights.flatten(1)).view(3, 3, *weights.shape[1:]).permute(2, 3, 0, 1), of_bias


def _grid(shape: Sequence[int]) -> tuple[int, int]:
    return math.ceil(shape[2] / OUT), math.ceil(shape[3] / OUT)


def _in_parts(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few images of each, as [N, H, W, C]."""
    at_once = math.ceil(TILES_AT_ONCE / math.prod(_grid(batches[0].shape)))
    return zip(*(batch.permute(0, 2, 3, 1).split(at_once) for batch in batches), strict=True)


def _tiles(images: Tensor, side: int, padding: int) -> Tensor:
    """[tiles, side², C]"""
    _, height, width, channels = images.shape
    margins = 0, 0, padding, padding + -width % OUT, padding, padding + -height % OUT
    windows = (F.pad(images, margins) if any(margins) else images).unfold(1, side, OUT).unfold(2, side, OUT)
    return windows.movedim(3, 5).reshape(-1, side**2, channels)


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _spectra(images: Tensor) -> Tensor:
    """[36, tiles, C]"""
    return _each(B.T, _tiles(images, IN, 1)).transpose(0, 1)


def _overlapped(tiles: Tensor) -> Tensor:
    """[N, rows, 6, columns, 6, C] -> [N, H, W, C], with the tiles added up where they overlap."""
    count, rows, _, columns, _, channels = tiles.shape
    sums = tiles.new_zeros(count, rows + 1, OUT, columns + 1, OUT, channels)
    for down, strip in enumerate(tiles.split(OUT, dim=2)):
        for across, part in enumerate(strip.split(OUT, dim=4)):
            sums[:, down : down + rows, : part.shape[2], across : across + columns, : part.shape[4]].add_(part)
    return sums.flatten(3, 4).flatten(1, 2)
