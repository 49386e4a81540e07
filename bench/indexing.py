"""Indexing at DomainNet's size and ten times that: the first start, and a later one."""

import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.files import marked
from bench.setting import Setting
from bench.table import Figure, Row
from fastdg.data.photos import photo

DOMAINS, CLASSES, TIMES = 6, 345, 10

# All that training does with its data before it builds a model, in a process of its own.
START = """
import json, re, sys
from pathlib import Path
from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.caveats import of_data
from fastdg.data.split import split_index
from fastdg.results.images import Images
from fastdg.data.index.vetting import vet
config = DataConfig(layout=sys.argv[2])
index = build_index(sys.argv[1], config)
vet(index, config), Images(index, config), of_data(index, split_index(index, config, 0))
print(json.dumps([len(index.files), int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])]))
"""


def measure(setting: Setting) -> Iterator[Row]:
    small, large = setting.folder / "tree", setting.folder / "larger tree"
    per_class = -(-setting.sizes.files // (DOMAINS * CLASSES))
    _write_tree(small, per_class)
    large.mkdir()
    for number in range(DOMAINS * TIMES):  # other paths to the same files, each of which is opened again
        (large / f"domain_{number}").symlink_to(small / f"domain_{number % DOMAINS}")
    for root, layouts in ((small, ("domainbed", "lists", "table")), (large, ("lists",))):
        _write_lists(root, per_class, with_table="table" in layouts)
        for layout in layouts:
            cache = setting.folder / f"cache of {root.name} as {layout}"
            (first, images, first_peak), *later = (
                _start(root, layout, cache) for _ in range(1 + setting.sizes.few_rounds)
            )
            figures = [Figure("first", [first], "s"), Figure("peak", [first_peak], "MB")]
            figures += [Figure("later", [run[0] for run in later], "s"), Figure("peak", [later[-1][2]], "MB")]
            yield Row(f"indexing {images:,} images as `{layout}`", figures)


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
    content = io.BytesIO()
    photo(64, 64, np.random.default_rng(0)).save(content, "JPEG")
    for domain in range(DOMAINS):
        for label in range(CLASSES):
            (root / f"domain_{domain}/class_name_{label}").mkdir(parents=True)
        for path, _ in _paths(f"domain_{domain}", per_class):
            (root / path).write_bytes(marked(content.getvalue(), path))


def _write_lists(root: Path, per_class: int, with_table: bool) -> None:
    rows = ["path,label,domain\n"]
    for domain in [folder.name for folder in root.iterdir()]:
        lines = [f"{path} {label}\n" for path, label in _paths(domain, per_class)]
        (root / f"{domain}_test.txt").write_text("".join(lines[::3]))
        (root / f"{domain}_train.txt").write_text("".join(lines[1::3] + lines[2::3]))
        rows += [f"{path},class_name_{label},{domain}\n" for path, label in _paths(domain, per_class * with_table)]
    if with_table:
        (root / "table.csv").write_text("".join(rows))
