"""Data on which only a leak can beat chance, and the split that a run has stored."""

import json

import numpy as np
from PIL import Image

from fastdg.cli import main
from fastdg.config import load_config
from fastdg.data.index.building import build_index
from fastdg.data.split import all_rows, split_index
from fastdg.run import Run

SMALL = "model.name=digits_cnn model.pretrained=false data.image_size=32 data.backend=torch train.device=cpu"
MEMORISES = f"{SMALL} model.tune=head probe.enabled=true probe.l2=1e-6 train.minutes=null train.steps=0"


def scene(seed, size=64):
    """Smooth and random, and unlike any other."""
    patches = np.random.default_rng(seed).integers(0, 256, (7, 7, 3), np.uint8)
    return Image.fromarray(patches).resize((size, size), Image.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_scenes(root, folders, count=60):
    """The classes x and y have nothing to do with the pictures."""
    for number, folder in enumerate(folders):
        for n in range(count):
            save(scene(1000 * number + n), root / folder / "xy"[n % 2] / f"{n:03}.png")
    return root


def command(name, root, out, keys):
    return ["train", name, f"data.root={root}", f"out={out}", *keys.split()]


def fit(name, root, out, keys=""):
    assert main(command(name, root, out, f"{MEMORISES} {keys}")) == 0
    return json.loads((out / "result.json").read_text())


def split_of(run):
    config = load_config(run / "config.yaml")
    index = build_index(config.data.root, config.data)
    return index, split_index(index, config.data, config.seed, record=Run(run).card.split)


def files_by_side(index, split):
    return [{index.files[row] for row in all_rows(part)} for part in (split.train, split.validation, split.target)]


def contents_by_side(run):
    index, split = split_of(run)
    return [set(index.headers["content"][all_rows(part)].tolist()) for part in (split.train, split.validation)]
