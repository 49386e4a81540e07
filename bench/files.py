"""Generated stand-ins for what a run reads: image files that cost as much to decode as real ones, and weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file

from fastdg.data.photos import photo

Rng = np.random.Generator

# name: classes, images of each class, and each domain's format
DATA_SETS = {
    "pacs": (7, 12, {"art_painting": "jpg", "cartoon": "jpg", "photo": "jpg", "sketch": "png"}),
    "domainnet": (
        345,
        1,
        {"clipart": "jpg", "infograph": "jpg", "painting": "jpg", "quickdraw": "png", "real": "jpg", "sketch": "jpg"},
    ),
}
PACS_SIDE, QUICKDRAW_SIDE, DOMAINNET_SIDES = 227, 300, (300, 800)
DISTINCT = 48  # images of a domain; the other files are copies, which decode no faster


def drawing(width: int, height: int, rng: Rng) -> Image.Image:
    paper = Image.new("RGB", (4 * width, 4 * height), "white")
    for _ in range(10):
        path = 4 * (rng.uniform(0, (width, height)) + rng.normal(0, 2, (14, 2)).cumsum(axis=0).cumsum(axis=0))
        ImageDraw.Draw(paper).line(path.ravel().tolist(), "black", 5)
    return paper.resize((width, height), Image.Resampling.BICUBIC)


def write_images(name: str, root: Path) -> Path:
    classes, per_class, domains = DATA_SETS[name]

    def write_domain(number: int, domain: str) -> None:
        rng, kind = np.random.default_rng(number), domains[domain]
        files = [root / domain / f"class_{c:03}" / f"{n}.{kind}" for c in range(classes) for n in range(per_class)]
        for position, file in enumerate(files):
            file.parent.mkdir(parents=True, exist_ok=True)
            if position >= DISTINCT:
                file.write_bytes(files[position % DISTINCT].read_bytes())
                continue
            side = PACS_SIDE if name == "pacs" else QUICKDRAW_SIDE if kind == "png" else None
            width, height = (side, side) if side else rng.integers(*DOMAINNET_SIDES, size=2).tolist()
            (drawing if kind == "png" else photo)(width, height, rng).save(file, quality=95 if side else 80)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_domain, range(len(domains)), domains))
    return root


def marked(jpeg: bytes, mark: str) -> bytes:
    """The same picture with a comment in its file, so that no two files are copies."""
    return jpeg[:2] + b"\xff\xfe" + (len(mark) + 2).to_bytes(2) + mark.encode() + jpeg[2:]


@torch.no_grad()
def write_weights(architecture: str, path: Path) -> Path:
    """Random, but with activations and gradients of a trained network's size. Zeros would flatter a GPU."""
    torch.manual_seed(0)
    network, rng = timm.create_model(architecture, zero_init_last=False), np.random.default_rng(0)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.fill_(0.4)
    images = np.stack([np.asarray((photo if n % 4 else drawing)(96, 96, rng)) for n in range(16)])
    network(torch.from_numpy(images).permute(0, 3, 1, 2) / 58 - 2)
    save_file(network.state_dict(), path)
    return path
