"""`resize_crops` in one launch, for any reduction. The images stay where the decoder put them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .resize import Box

PIXELS_PER_PROGRAM = 256


@triton.jit
def _window(position: tl.tensor, length: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """For each output position: its centre among the inputs, and its first input. Then the filter's half width."""
    scale = length.to(tl.float32) / size
    centre, radius = (position.to(tl.float32) + 0.5) * scale, tl.maximum(scale, 1.0)
    return centre, tl.maximum(centre - radius + 0.5, 0.0).to(tl.int32), radius


@triton.jit
def _weight(place: tl.tensor, length: tl.tensor, centre: tl.tensor, radius: tl.tensor) -> tl.tensor:
    triangle = 1 - tl.abs(place.to(tl.float32) + 0.5 - centre) / radius
    return tl.where(place < length, tl.maximum(triangle, 0.0), 0.0)


@triton.jit
def resize_kernel(
    table: tl.tensor, result: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A row of `table` is a crop: its first pixel's address, its three strides, its size and its place."""
    programs_per_plane = tl.cdiv(HEIGHT * WIDTH, BLOCK)
    plane = tl.program_id(0) // programs_per_plane  # of an image and a channel
    crop = table + 10 * (plane // 3)
    source = tl.load(crop).to(tl.pointer_type(tl.uint8)) + plane % 3 * tl.load(crop + 1)
    row_stride, column_stride = tl.load(crop + 2), tl.load(crop + 3)
    width, height = tl.load(crop + 4).to(tl.int32), tl.load(crop + 5).to(tl.int32)
    left, top = tl.load(crop + 6).to(tl.int32), tl.load(crop + 7).to(tl.int32)
    new_width, new_height = tl.load(crop + 8).to(tl.int32), tl.load(crop + 9).to(tl.int32)

    pixel = tl.program_id(0) % programs_per_plane * BLOCK + tl.arange(0, BLOCK)
    column, row = pixel % WIDTH - left, pixel // WIDTH - top
    shown = (column >= 0) & (column < new_width) & (row >= 0) & (row < new_height)
    x_centre, x_first, x_radius = _window(tl.where(shown, column, 0), width, new_width)
    y_centre, y_first, y_radius = _window(tl.where(shown, row, 0), height, new_height)
    total, weights = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    down = 0
    while down < 2 * y_radius:
        y = y_first + down
        y_weight = _weight(y, height, y_centre, y_radius)
        across = 0
        while across < 2 * x_radius:
            x = x_first + across
            weight = y_weight * _weight(x, width, x_centre, x_radius)
            value = tl.load(source + y * row_stride + x * column_stride, mask=weight > 0, other=0)
            total += weight * value.to(tl.float32)
            weights += weight
            across += 1
        down += 1
    level = tl.where(shown, total / weights + 0.5, 0.0).to(tl.uint8)
    tl.store(result + plane.to(tl.int64) * (HEIGHT * WIDTH) + pixel, level, mask=pixel < HEIGHT * WIDTH)


def resize_crops_triton(images: list[Tensor], boxes: list[Box], places: list[Box], canvas: tuple[int, int]) -> Tensor:
    """The images must have been allocated on the current stream, or outlive its work."""
    rows = []
    for image, (left, top, width, height), place in zip(images, boxes, places, strict=True):
        strides = image.stride()
        rows.append([image.data_ptr() + top * strides[1] + left * strides[2], *strides, width, height, *place])
    table = torch.tensor(rows, pin_memory=images[0].is_cuda).to(images[0].device, non_blocking=True)
    result = images[0].new_empty(len(images), 3, *canvas)
    with torch.cuda.device_of(result):
        programs = 3 * len(images) * triton.cdiv(canvas[0] * canvas[1], PIXELS_PER_PROGRAM)
        resize_kernel[(programs,)](table, result, HEIGHT=canvas[0], WIDTH=canvas[1], BLOCK=PIXELS_PER_PROGRAM)
    return result
