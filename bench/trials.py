"""What the first trial of DomainBed's search costs a worker that has nothing compiled, and what further ones do."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from shutil import rmtree

import torch
from torch._dynamo.utils import counters

from bench.setting import Case, Setting
from bench.table import Figure, Row
from fastdg.common.kept import keeping
from fastdg.common.paths import CACHE_VARIABLE
from fastdg.config import Config
from fastdg.progress import hide_progress
from fastdg.recipe.run import train
from fastdg.runtime.isolation import own_torch_state
from fastdg.sweep.search import draw, shipped_space

METHODS = "erm", "teach_dcaug"
NETWORK, STEPS = "resnet18", 10


def measure(setting: Setting, method: str) -> Iterator[Row]:
    case, folder = Case("pacs", NETWORK, method), setting.folder / f"trials of {method}"
    space, configs = shipped_space(setting.config(case), None), []
    for trial in range(1 + setting.sizes.few_rounds):  # trial 0 has the defaults, as in DomainBed
        drawn = [f"{key}={value}" for key, value in draw(space, 0, trial).items()] if trial else []
        configs.append(setting.config(case, f"train.steps={STEPS}", f"out={folder / 'run'}", *drawn))
    with ProcessPoolExecutor(1, get_context("spawn")) as worker:
        wall, cpu, compiled = zip(*worker.submit(_costs, configs, folder).result(), strict=True)

    title = f"a trial of `{method}`, {NETWORK}, {STEPS} steps"
    ran = {"batch_per_domain": [config.data.batch_per_domain for config in configs], "compilations": compiled}
    for clock, (first, *further) in {"wall": wall, "CPU": cpu}.items():
        figures = [Figure("first", [first], "s"), Figure("further", further, "s")]
        figures.append(Figure("first over further", [first / each for each in further], "×"))
        yield Row(f"{title}, {clock} time", figures, what_ran={"fastdg": ran})


def _costs(configs: list[Config], folder: Path) -> list[tuple[float, float, int]]:
    """The imports are over by now, which counts against the ratio."""
    os.environ.update({CACHE_VARIABLE: str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")})

    def totals() -> tuple[float, float, int]:
        return time.perf_counter(), sum(os.times()[:4]), counters["frames"]["total"]

    costs = []
    with keeping():
        for config in configs:
            wall, cpu, compiled = totals()
            with own_torch_state(config.train.device != "cpu" and torch.cuda.is_available()):
                train(config, hide_progress)
            now = totals()
            costs.append((now[0] - wall, now[1] - cpu, now[2] - compiled))
            rmtree(str(config.out))
    return costs
