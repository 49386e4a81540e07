"""Times a trainer that has random weights and is then thrown away."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch

from fastdg.config import Config
from fastdg.config.presets import Settings
from fastdg.config.sizing import with_keys
from fastdg.data.index import Index
from fastdg.data.loading.cache import spare_memory
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.split import Split
from fastdg.models.inference import for_inference
from fastdg.runtime.allocator import keep_freed_memory
from fastdg.runtime.device import Runtime, choose_runtime
from fastdg.runtime.ranks import Ranks
from fastdg.training.auto.budget import Costs
from fastdg.training.capture import trial_batch
from fastdg.training.rehearsal import rehearse
from fastdg.training.trainer import Trainer

LEAST_SECONDS = 1.0  # for which each thing is timed
DECODED = 24  # images

# Compiling would take longer than all the rest, so a GPU's real run is faster than this one.
THROWAWAY: Settings = {"model.pretrained": False, "dcaug.domain_pretrained": False, "train.compile": False}
THROWAWAY |= {"sfa.warmup": 0, "train.head_warmup": 0, "model.init": None}


def measure_costs(config: Config, index: Index, split: Split, ranks: Ranks) -> Costs:
    """Every rank takes part, and all get the slowest one's figures."""
    with _silence():  # the real trainer gives the same warnings
        own = _costs(with_keys(config, THROWAWAY), index, split, ranks)
    gc.collect()
    torch.cuda.empty_cache()
    return Costs(*map(max, zip(*ranks.from_each(own), strict=True)))


def _costs(config: Config, index: Index, split: Split, ranks: Ranks) -> Costs:
    began = time.perf_counter()
    runtime = choose_runtime(config.train, ranks)
    if runtime.device.type == "cpu":
        keep_freed_memory()
    trainer = Trainer(config, split, runtime)
    frozen, batch = trainer.frozen, trial_batch(trainer, step=config.method_warmup + 1)
    upper = frozen.above(trainer.final_model) if frozen else trainer.final_model
    above = for_inference(upper, runtime, trainer.inference_batch)
    building = time.perf_counter() - began

    rehearse(trainer)
    decoding = _decoding(config, index, split)
    step = 0.0
    if config.train.steps:
        trainer.train_step(batch)  # the first one allocates and tunes
        step = _seconds(lambda: trainer.train_step(batch), runtime) + decoding * len(batch.images)

    # The seconds that one more image adds, up to the end of the frozen part and above it. The ranks share the images.
    images = batch.images[: trainer.inference_batch]
    at_once = len(images) * ranks.count
    features = frozen(images) if frozen else images
    lower = decoding / ranks.count + (_seconds(lambda: frozen(images), runtime) / at_once if frozen else 0)
    rest = _seconds(lambda: above(features), runtime) / at_once

    held_out = sum(map(len, split.validation.values()))
    room = spare_memory(runtime.device) if config.data.cache_gb is None else config.data.cache_gb * 1e9
    cached = min(held_out, ranks.count * room / features[0].nbytes)
    evaluation = held_out * rest + (held_out - cached) * lower
    costs = Costs(
        once=building + cached * lower + evaluation,
        probed_image=lower + rest,
        step=step,
        evaluation=evaluation,
    )
    return Costs(*(2 * cost for cost in costs)) if config.train.retrain else costs


def _decoding(config: Config, index: Index, split: Split) -> float:
    """Seconds for one training image on the CPU. Large photos can cost more than the network does."""
    rows = np.random.default_rng(0).choice(np.concatenate(list(split.train.values())), DECODED)
    with closing(Loader("torch", index, config.data, DECODED, torch.device("cpu"))) as loader:
        began = time.perf_counter()
        list(loader.load(evaluation_requests(index, rows, DECODED)))
        return (time.perf_counter() - began) / DECODED


def _seconds(work: Callable[[], object], runtime: Runtime) -> float:
    """The mean of as many calls as take LEAST_SECONDS, which is the same number on every rank."""
    runtime.synchronize()
    began = time.perf_counter()
    calls, seconds = 0, 0.0
    while seconds < LEAST_SECONDS:
        work()
        runtime.synchronize()
        calls, seconds = calls + 1, runtime.ranks.from_first(lambda: time.perf_counter() - began)
    return seconds / calls


@contextmanager
def _silence() -> Iterator[None]:
    logger = logging.getLogger("fastdg")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
