"""A trainer in a process of its own, so that it has its own allocator, its own peak of memory and its own start."""

import gc
import multiprocessing
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.baseline_data import BaselineLoader
from bench.baseline_step import BaselineStep
from bench.machine import seconds
from bench.peer import Peer
from bench.setting import open_data
from fastdg.common.tracking import Work, tracked_by
from fastdg.config import Config
from fastdg.data.loading.batches import training_batches
from fastdg.data.loading.cache import CachedLoader
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.loading.resident import ResidentLoader, choose_resident
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer
from fastdg.evaluation import Evaluator
from fastdg.models.inference import for_inference
from fastdg.runtime.allocator import keep_freed_memory
from fastdg.runtime.device import choose_runtime

BASELINES, PEER = ("plain", "careful"), "authors"


@dataclass(frozen=True)
class Turn:
    seconds: float  # a step
    stages: dict[str, float]  # seconds a step
    peak_bytes: int


class StageClock:
    """On a GPU it reads the device's own clock, so `waiting for data` is time in which the device had no work."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def __call__(self, work: Work) -> Iterator[None]:
        start = self._now()
        yield
        self.spans.append((work.name, start, self._now()))

    def totals(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for stage, start, end in self.spans:
            totals[stage] += start.elapsed_time(end) / 1000 if self.on_gpu else end - start
        return totals

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class Contender:
    """Built as `fastdg train` builds it, or as a baseline. It has taken its first step when it is returned."""

    def __init__(self, name: str, config: Config, peer: Path | None) -> None:
        start = time.perf_counter()
        is_other = name in (*BASELINES, PEER)
        if is_other:
            config.train.compile = False
        self.config, self.runtime = config, choose_runtime(config.train)
        if is_other:
            torch.backends.cudnn.allow_tf32 = True  # torch's default, which they leave as it is
        self.index, self.split = index, split = open_data(config)
        self.batch_size, device = config.data.batch_per_domain * len(split.train), self.runtime.device
        self.step: Any
        self.batches: Iterator[Any]
        if name == PEER and peer:
            self.step = Peer(peer, config, device)
            self.batches = self.step.batches()
        elif name in BASELINES:
            self.batches = iter(BaselineLoader(config, index, split, device, config.train.steps))
            self.step = BaselineStep(config, len(split.classes), len(split.train), self.runtime, name == "careful")
        else:
            if device.type == "cpu":
                keep_freed_memory()
            self.trainer = Trainer(config, split, self.runtime)
            self.step = self.trainer.train_step
            for_step = start_up(self.trainer, range(1, config.train.steps + 1))
            loader = Loader(choose_backend(config.data.backend), index, config.data, self.batch_size, device)
            self.backend = loader.name
            rows = np.concatenate(list(split.train.values()))
            is_resident = choose_resident(config.data, index, rows, self.runtime, for_step)
            source = ResidentLoader(loader, rows) if is_resident else loader
            self.batches = training_batches(config, index, split, source, range(1, config.train.steps + 1))
        self.turn(0, 1)
        self.first_step = time.perf_counter() - start

    def turn(self, untimed: int, timed: int) -> Turn:
        for _ in range(untimed):
            self.step(next(self.batches))
        clock = StageClock(self.runtime.device)
        if clock.on_gpu:
            torch.cuda.reset_peak_memory_stats()  # the first steps try out algorithms in large buffers
        with tracked_by(clock):
            elapsed = seconds(lambda: self.step(next(self.batches)), self.runtime, timed)
        stages = {stage: total / timed for stage, total in clock.totals().items()}
        if not clock.on_gpu:
            return Turn(elapsed, stages, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        peak = torch.cuda.max_memory_reserved()  # a graph's memory is reserved, and never counts as allocated
        torch.cuda.empty_cache()  # the next arm needs the room
        return Turn(elapsed, stages, peak)

    def what_ran(self) -> dict[str, Any]:
        """fastdg's side of any fallback, so that a figure is not credited to code that did not run."""
        how: dict[str, Any] = {
            "backend": self.backend,
            "compiled": self.runtime.compiled,
            "cuda_graphs": bool(self.trainer.graphs),
        }
        scoring = [scorer.name for scorer in self.trainer.scorers.values()]
        how |= {"ways": self.runtime.ways.taken, "given_up": list(self.runtime.ways.given_up)}
        scored = self.trainer.dcaug and self.trainer.dcaug.scored
        return how | {"scoring": scoring, "scored": scored, "kernels": self.trainer.kernels}

    def evaluation_rates(self, rounds: int) -> dict[str, list[float]]:
        """Images a second, when each evaluation decodes and when it need not."""
        size = 2 * self.batch_size
        parts = {"": np.resize(np.arange(len(self.index.files)), (8 if self.runtime.compiled else 1) * size)}
        loader = Loader(self.backend, self.index, self.config.data, size, self.runtime.device)
        loaders: dict[str, Loader | CachedLoader] = {
            "cached": CachedLoader(loader, None),
            "decoding": loader,
        }
        rates: dict[str, list[float]] = defaultdict(list)
        model = for_inference(self.trainer.final_model, self.runtime, size)
        for name, source in [*loaders.items()] * (1 + rounds):
            evaluate = Evaluator(self.index, self.split, source, size, self.runtime)
            elapsed = seconds(lambda: evaluate(model, parts), self.runtime)  # noqa: B023
            rates[name].append(sum(map(len, parts.values())) / elapsed)
        return {name: values[1:] for name, values in rates.items()}


_contender: list[Contender] = []  # in the arm's process


def _start(name: str, config: Config, peer: Path | None) -> float:
    _contender.append(Contender(name, config, peer))
    return _contender[0].first_step


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_contender[0], *arguments)


def _stop() -> None:
    _contender.clear()
    gc.collect()  # ends the loaders' workers and threads


class Arm:
    def __init__(self, name: str, config: Config, peer: Path | None) -> None:
        # Forking from a server saves importing torch for every arm, but CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload([__name__])
        self._process = ProcessPoolExecutor(1, context)
        try:
            self.first_step = self._process.submit(_start, name, config, peer).result()
        except Exception:
            self._process.shutdown()
            raise

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of `Contender` in the arm's process."""
        return self._process.submit(_call, method, *arguments).result()

    def close(self) -> None:
        self._process.submit(_stop)
        self._process.shutdown()
