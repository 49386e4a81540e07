"""Trains a network for some seconds, as `fastdg train` would, and tells what its checks at start-up found."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from fastdg.config import Config, load_config
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.loading.batches import training_batches
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.photos import photo
from fastdg.data.split import Split, split_index
from fastdg.doctor.findings import Finding
from fastdg.engine.capture import CAPTURE
from fastdg.engine.passes import PASSES
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer
from fastdg.runtime.allocator import keep_freed_memory
from fastdg.runtime.device import Runtime, choose_runtime
from fastdg.runtime.ways import Problem

SECONDS = 3.0  # for each rate
UNTIMED = 4  # steps, which use up the batches that a loader has made ahead
PER_DOMAIN = {"cuda": 32, "cpu": 2}  # images in a step, from each of three domains


def check(runtime: Runtime, folder: Path, model: str, method: str) -> Iterator[Finding]:
    device = runtime.device.type
    keys = f"method={method} model.name={model} data.target=null train.steps=1000000"
    keys += f" train.device={device} data.batch_per_domain={PER_DOMAIN[device]}"
    weights = _write_weights(model, folder / "weights.safetensors")
    config = load_config("pacs", [*keys.split(), f"data.root={folder}", f"model.pretrained={weights}"])
    index = build_index(_write_photos(folder / "data"), config.data)
    split = split_index(index, config.data, config.seed)
    if device == "cpu":
        keep_freed_memory()
    trainer = Trainer(config, split, choose_runtime(config.train))
    start_up(trainer, trainer.steps_left)
    yield from start_up_findings(trainer)
    yield _speed(config, index, split, trainer)


def start_up_findings(trainer: Trainer) -> Iterator[Finding]:
    runtime, model = trainer.runtime, trainer.config.model.name
    given_up = runtime.ways.given_up

    def finding(name: str, word: str, is_on: bool, when_on: str, when_off: str) -> Finding:
        problems: dict[str, Problem] = {way: problem for way, problem in given_up.items() if word in way}
        if not problems:
            return Finding(f"{model}, {name}", "ok" if is_on else "off", when_on if is_on else when_off)
        is_wrong = any(problem.wrong_values for problem in problems.values())
        text = "; ".join(f"runs do without {way}: {problem.text}" for way, problem in problems.items())
        return Finding(f"{model}, {name}", "wrong" if is_wrong else "off", text)

    on_cpu = "a CPU runs eagerly"
    passes = f", and the {way} passes were the faster" if (way := runtime.ways.taken.get(PASSES)) else ""
    yield finding("compiling", "compil", runtime.compiled, f"each part gives its eager values{passes}", on_cpu)
    yield finding("capture", CAPTURE, bool(trainer.graphs), "a replay gives the step's own values", on_cpu)
    if trainer.scorers:
        name = next(iter(trainer.scorers.values())).name
        faster = ", and was the faster way" if "label scoring" in runtime.ways.taken else ""
        yield finding("scoring", "layers", True, f"the {name} network gives the model's own features{faster}", "")


def _speed(config: Config, index: Index, split: Split, trainer: Trainer) -> Finding:
    runtime, name, size = trainer.runtime, f"{config.model.name}, speed", trainer.shard.total
    with closing(Loader(choose_backend("auto"), index, config.data, size, runtime.device)) as loader:
        batches = training_batches(config, index, split, loader, trainer.steps_left)
        batch, steps = next(batches), count(1)
        for _ in range(UNTIMED):
            totals = trainer.train_step(replace(next(batches), step=next(steps)))
        fed = size * _rate(lambda: trainer.train_step(replace(next(batches), step=next(steps))), runtime)
        alone = size * _rate(lambda: trainer.train_step(replace(batch, step=next(steps))), runtime)
        loading = size * _rate(lambda: next(batches), runtime)
    if not math.isfinite(loss := float(totals.metrics["loss"])):
        return Finding(name, "wrong", f"the loss is {loss}")
    text = (
        f"{config.method} trains {fed:,.1f} images/s. The device alone does {alone:,.1f} and the {loader.name} loader "
        f"{loading:,.0f}, so the {'device' if alone <= loading else 'loader'} sets the pace"
    )
    return Finding(name, "ok", text, {"images_per_second": fed, "device_alone": alone, "loader_alone": loading})


def _rate(step: Callable[[], object], runtime: Runtime) -> float:
    """Steps a second. The host may queue them far faster than the device takes them, so it waits now and then."""
    runtime.synchronize()
    began, steps, lot = time.perf_counter(), 0, 2
    while (seconds := time.perf_counter() - began) < SECONDS:
        for _ in range(lot):
            step()
        runtime.synchronize()
        steps, lot = steps + lot, min(2 * lot, 32)
    return steps / seconds


def _write_weights(model: str, path: Path) -> Path:
    """Random ones. timm starts each residual branch at zero, which would hide a fault in it."""
    torch.manual_seed(0)
    network = timm.create_model(model)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)
    save_file(network.state_dict(), path)
    return path


def _write_photos(root: Path) -> Path:
    """Of the size of DomainNet's."""
    rng = np.random.default_rng(0)
    for domain, label, number in product("abc", "xy", range(3)):
        (root / domain / label).mkdir(parents=True, exist_ok=True)
        photo(600, 450, rng).save(root / domain / label / f"{number}.jpg", quality=80)
    return root
