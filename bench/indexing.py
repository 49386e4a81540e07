"""Indexing at DomainNet's size and ten times that: the first start, and a later one."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from bench.setting import Setting
from bench.table import Figure, Row
from fastdg.data.copies.signatures import SIDE
from fastdg.data.index.workers import in_chunks

DOMAINS, CLASSES, TIMES = 6, 345, 10

# All that training does with its data before it builds a model, in a process of its own.
START = """
import json, re, sys
from pathlib import Path
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.caveats import of_data
from fastdg.data.copies.memory import Memory
from fastdg.data.split import all_rows, split_index
from fastdg.run.images import Images
from fastdg.data.index.vetting import vet
keys = {"split": "stratified", "copies": "near"} if sys.argv[2] == "near" else {"layout": sys.argv[2]}
config = DataConfig(**keys)
index = build_index(sys.argv[1], config)
split = split_index(index, config, 0)
vet(index, config), Images(index, config), of_data(index, split)
Memory.of(index, all_rows(split.train), all_rows(split.validation), bool(config.copies)).as_json()
print(json.dumps([len(index.files), int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])]))
"""


def measure(setting: Setting) -> Iterator[Row]:
    small, large = setting.folder / "tree", setting.folder / "larger tree"
    per_class = -(-setting.sizes.files // (DOMAINS * CLASSES))
    _write_tree(small, per_class)
    large.mkdir()
    for number in range(DOMAINS * TIMES):  # other paths to the same files, each of which is opened again
        (large / f"domain_{number}").symlink_to(small / f"domain_{number % DOMAINS}")
    for root, layouts in ((small, ("domainbed", "near", "lists", "table")), (large, ("lists",))):
        _write_lists(root, per_class, with_table="table" in layouts)
        for layout in layouts:
            cache = setting.folder / f"cache of {root.name} as {layout}"
            (first, images, first_peak), *later = (
                _start(root, layout, cache) for _ in range(1 + setting.sizes.few_rounds)
            )
            figures = [Figure("first", [first], "s"), Figure("peak", [first_peak], "MB")]
            figures += [Figure("later", [run[0] for run in later], "s"), Figure("peak", [later[-1][2]], "MB")]
            if layout == "near":
                figures.append(Figure("one reduced decode of each", [_decoding(root)], "s"))
            how = "with `data.copies=near`" if layout == "near" else f"as `{layout}`"
            yield Row(f"indexing {images:,} images {how}", figures)


def _decoding(root: Path) -> float:
    """Seconds for Pillow alone, in as many processes."""
    paths = [str(path) for path in root.glob("*/*/*")]

    def decode(part: slice) -> None:
        for path in paths[part]:
            with Image.open(path) as image:
                image.thumbnail((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=1)

    began = time.perf_counter()
    list(in_chunks("decoding", len(paths), 100, decode))
    return time.perf_counter() - began


def _start(root: Path, layout: str, cache: Path) -> tuple[float, int, float]:
    """Seconds, with Python's own start; images; megabytes."""
    began, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": str(cache)}
    done = subprocess.run(
        [sys.executable, "-c", START, root, layout], env=environment, stdout=subprocess.PIPE, check=True
    )
    images, kibibytes = json.loads(done.stdout)
    return time.perf_counter() - began, images, kibibytes * 1024 / 1e6


def _paths(domain: str, per_class: int) -> Iterator[tuple[str, int]]:
    """As long as DomainNet's."""
    return ((f"{domain}/class_name_{c}/picture_{c:03}_{n:06}.jpg", c) for c in range(CLASSES) for n in range(per_class))


def _write_tree(root: Path, per_class: int) -> None:
    """Every picture is another, or the search for copies would have nothing to do."""
    paths = [root / path for domain in range(DOMAINS) for path, _ in _paths(f"domain_{domain}", per_class)]
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True)

    def write(part: slice) -> None:
        rng = np.random.default_rng(part.start)
        for path in paths[part]:
            coarse, fine = (Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 16))
            Image.blend(coarse.resize((64, 64)), fine.resize((64, 64)), 0.4).save(path)

    list(in_chunks("writing", len(paths), 1000, write))


def _write_lists(root: Path, per_class: int, with_table: bool) -> None:
    rows = ["path,label,domain\n"]
    for domain in [folder.name for folder in root.iterdir()]:
        lines = [f"{path} {label}\n" for path, label in _paths(domain, per_class)]
        (root / f"{domain}_test.txt").write_text("".join(lines[::3]))
        (root / f"{domain}_train.txt").write_text("".join(lines[1::3] + lines[2::3]))
        rows += [f"{path},class_name_{label},{domain}\n" for path, label in _paths(domain, per_class * with_table)]
    if with_table:
        (root / "table.csv").write_text("".join(rows))
