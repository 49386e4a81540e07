"""A picture of every operation over its range."""

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fastdg.augment.spaces import search_space
from fastdg.augment.stages import apply

STEPS, SIDE, MARGIN, CAPTION = 9, 112, 110, 18


def draw_preview(images: Tensor, space: str) -> Image.Image:
    """`images` are uint8 [N, 3, S, S]. Each row takes the next one, and begins with it unchanged."""
    ranges = {op: each for op, each in search_space(space, images.shape[-1]).items() if op != "Identity"}
    sheet = Image.new("RGB", (MARGIN + (STEPS + 1) * (SIDE + 4), len(ranges) * (SIDE + CAPTION + 4) + 4), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for line, (op, each) in enumerate(ranges.items()):
        low, high = each.bounds
        magnitudes = torch.linspace(low, high, STEPS if high > low else 1).tolist()
        magnitudes = [round(value) for value in magnitudes] if each.whole else magnitudes
        ops = ["Identity", *[op] * len(magnitudes)]
        views = apply(images[line % len(images)].expand(len(ops), -1, -1, -1), ops, [0, *magnitudes])
        captions, top = (
            ["original", *(f"{value:.3g}" * (high > low) for value in magnitudes)],
            4 + line * (SIDE + CAPTION + 4),
        )
        draw.text((6, top + SIDE // 2), op, "black", font, anchor="lm")
        for column, (view, caption) in enumerate(zip(views, captions, strict=True)):
            left = MARGIN + column * (SIDE + 4)
            sheet.paste(Image.fromarray(view.permute(1, 2, 0).numpy()).resize((SIDE, SIDE)), (left, top))
            draw.text((left + SIDE // 2, top + SIDE + 2), caption, "#555555", font, anchor="ma")
    return sheet
