"""Times a trainer that has random weights and is then thrown away."""

import gc
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch

from fastdg.common.quiet import silenced
from fastdg.config import Config
from fastdg.config.presets import Settings
from fastdg.config.sizing import with_keys
from fastdg.data.index import Index, Ints
from fastdg.data.loading import cache
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.loading.resident import choose_resident
from fastdg.data.split import Split
from fastdg.engine.rehearsal import rehearse
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer
from fastdg.engine.trials import trial_batch
from fastdg.methods.probe import MOST_ITERATIONS, fit_probe
from fastdg.models.inference import for_inference
from fastdg.recipe.auto.budget import Costs
from fastdg.recipe.probe_views import ViewLoader
from fastdg.runtime.device import Runtime, choose_runtime
from fastdg.runtime.memory import spare_memory
from fastdg.runtime.ranks import Ranks

LONG_STEP = 4.0  # seconds. Timing a second one would cost more than it tells
LEAST_SECONDS = 1.0  # for which each thing is timed
TIMED_ON_CPU = 12  # images. A larger batch is no faster there
FITTED_ROWS, FITTED_ITERATIONS = 2048, 5
QUEUED = {"cpu": 1, "cuda": 4}  # batches that are timed together. On a GPU, the host works ahead

THROWAWAY: Settings = {"model.pretrained": False, "dcaug.domain_pretrained": False}
THROWAWAY |= {"sfa.warmup": 0, "train.head_warmup": 0, "model.init": None, "model.head": "linear"}


def measure_costs(config: Config, index: Index, split: Split, ranks: Ranks) -> Costs:
    """Every rank takes part, and all get the slowest one's figures."""
    with silenced(), ExitStack() as stack:  # the real trainer gives the same warnings
        own = _costs(with_keys(config, THROWAWAY), index, split, ranks, stack)
    gc.collect()
    torch.cuda.empty_cache()
    return Costs(*map(max, zip(*ranks.from_each(own), strict=True)))


def _costs(config: Config, index: Index, split: Split, ranks: Ranks, stack: ExitStack) -> Costs:
    """It is compiled, captured and fed as the real one will be, which then finds the compiled code in the cache."""
    began = time.perf_counter()
    runtime = choose_runtime(config.train, ranks)
    on_cpu = runtime.device.type == "cpu"
    trainer = Trainer(config, split, runtime)
    stack.callback(trainer.graphs.clear)
    frozen, batch = trainer.frozen, trial_batch(trainer, step=config.method_warmup + 1)
    upper = frozen.above(trainer.final_model) if frozen else trainer.final_model
    above = for_inference(upper, runtime, trainer.inference_batch)
    rehearse(trainer)
    for_step = start_up(trainer, trainer.steps_left)
    starting = time.perf_counter() - began

    def with_decoding(computing: float, decoding: float) -> float:
        return computing + decoding if on_cpu else max(computing, decoding)  # a CPU's cores do both

    sources = np.concatenate(list(split.train.values()))
    decode = partial(_decoding, config, index, sources, trainer, choose_backend(config.data.backend), runtime.device)
    decoding = decode()
    step = keeping = 0.0
    if config.train.steps:
        step = _seconds(lambda: trainer.train_step(batch), runtime, least=1e-9)
        if step < LONG_STEP or not on_cpu or runtime.compiled:  # the first one allocates and tunes
            step = _seconds(lambda: trainer.train_step(batch), runtime)
        if config.distill.teacher:
            step = with_decoding(step, (decoding + decode(as_views=True)) / 2 * len(batch.images))
        elif choose_resident(config.data, index, sources, runtime, for_step):
            keeping = len(sources) * _decoding(config, index, sources, trainer, "torch", torch.device("cpu"))
        else:
            step = with_decoding(step, decoding * len(batch.images))

    # The seconds that one more image adds, up to the end of the frozen part and above it. The ranks share the images.
    count = min(trainer.inference_batch, len(batch.images), TIMED_ON_CPU if on_cpu else len(batch.images))
    count = trainer.inference_batch if runtime.compiled else count
    images = batch.images[torch.arange(count) % len(batch.images)]  # a compiled network is used at one size
    at_once = count * ranks.count
    features = frozen(images) if frozen else images
    lower = _seconds(lambda: frozen(images), runtime) / at_once if frozen else 0
    rest = _seconds(lambda: above(features), runtime) / at_once
    from_file = with_decoding(lower + rest, decoding / ranks.count)

    held_out, cache_gb = sum(map(len, split.validation.values())), config.data.cache_gb
    room = spare_memory(runtime.device, cache.SHARE, for_step) if cache_gb is None else cache_gb * 1e9
    cached = min(held_out, ranks.count * room / features[0].nbytes)
    evaluation = cached * rest + (held_out - cached) * from_file
    once = (0 if runtime.compiled else starting) + keeping + cached * (from_file - rest) + evaluation
    probing = with_decoding(lower + rest, decode(as_views=True) / ranks.count) if config.probe.views else from_file
    costs = Costs(once, probing, step, evaluation, _fitting(trainer) if config.probe.enabled else 0)
    return costs.times(1 + config.train.retrain)._replace(compiling=starting if runtime.compiled else 0)


def _fitting(trainer: Trainer) -> float:
    """Seconds for one image, if the fit takes all its iterations. The plain probe and any refit are not counted."""
    head, device = trainer.final_model.head, trainer.runtime.device
    features = torch.randn(1, FITTED_ROWS, head.in_features, device=device)
    labels = torch.arange(FITTED_ROWS, device=device) % head.out_features
    weights = torch.full((1, FITTED_ROWS), 1 / FITTED_ROWS, device=device)
    fit = partial(fit_probe, features, labels, weights, head.out_features, 1e-3, None, FITTED_ITERATIONS)
    fit()
    return _seconds(fit, trainer.runtime, least=0.2) * MOST_ITERATIONS / FITTED_ITERATIONS / FITTED_ROWS


def _decoding(
    config: Config,
    index: Index,
    rows: Ints,
    trainer: Trainer,
    backend: str,
    device: torch.device,
    as_views: bool = False,
) -> float:
    """Seconds for one image in that loader. Large photos can cost more than the network does."""
    size = len(trainer.shard)
    rows = np.random.default_rng(0).choice(rows, QUEUED[device.type] * size)
    with closing(Loader(backend, index, config.data, size, device)) as loader:
        source = ViewLoader(loader, index, trainer.views, 0) if as_views else loader
        deque(source.load(evaluation_requests(index, rows[: len(rows) // 4 + 1], size)), 0)  # the decoder starts
        began = time.perf_counter()
        deque(source.load(evaluation_requests(index, rows, size)), 0)
        trainer.runtime.synchronize()
        return (time.perf_counter() - began) / len(rows)


def _seconds(work: Callable[[], object], runtime: Runtime, least: float = LEAST_SECONDS) -> float:
    """The mean of as many calls as take `least` seconds, which is the same number on every rank."""
    runtime.synchronize()
    began = time.perf_counter()
    calls, seconds = 0, 0.0
    queued = QUEUED[runtime.device.type]
    while seconds < least:
        for _ in range(queued):
            work()
        runtime.synchronize()
        calls, seconds = calls + queued, runtime.ranks.from_first(lambda: time.perf_counter() - began)
    return seconds / calls
