"""One run, from its config to its result."""

import logging
import os
import platform
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import Any

import torch

from fastdg.config import Config
from fastdg.data.cache import CachedLoader
from fastdg.data.index import Index, build_index
from fastdg.data.loader import choose_backend, make_loader
from fastdg.data.split import Split, split_index
from fastdg.data.synthetic import ROOT_NAME, synthetic_root
from fastdg.engine.advice import advise
from fastdg.engine.allocator import keep_freed_memory
from fastdg.engine.batches import training_batches
from fastdg.engine.evaluation import Evaluator
from fastdg.engine.loop import Progress, fit
from fastdg.engine.runtime import choose_runtime
from fastdg.engine.step import Step
from fastdg.engine.trace import Trace
from fastdg.errors import TrainingError, UserError, first_line
from fastdg.paths import user_path
from fastdg.results.model_file import restore_weights
from fastdg.results.run_folder import RunFolder

log = logging.getLogger(__name__)

LIBRARIES = ("fastdg", "torch", "torchvision", "timm", "kornia", "triton", "nvidia.dali")


def train(config: Config, progress: Callable[[int], AbstractContextManager[Progress]]) -> dict[str, Any]:
    """Returns what result.json holds. Every check comes before the first write."""
    try:
        return _train(config, progress)
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            f"{first_line(error).partition('. ')[0]}. Lower data.batch_per_domain, data.image_size or data.cache_gb, "
            "or check that no other job is using the device."
        ) from None


def _train(config: Config, progress: Callable[[int], AbstractContextManager[Progress]]) -> dict[str, Any]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("a run is one process on one device, and this was started as several. Start it with python.")
    folder = RunFolder(user_path(str(config.out)))
    finished = folder.finished_result(config)
    index = _find_data(config)
    if finished is not None:
        folder.check_same_data(finished, index.fingerprint())
        log.info("%s already holds this run, finished. Choose another `out` to train it again", folder.path)
        return finished

    split = split_index(index, config.data.target, config.seed, config.data.holdout)
    backend = choose_backend(config.data.backend)
    runtime = choose_runtime(config.train)
    if runtime.device.type == "cpu":
        keep_freed_memory()
    step = Step(config, split, runtime)
    advise(config)
    _describe(config, split, step, backend)

    with ExitStack() as stack:
        stack.enter_context(folder.claim(config))
        batch_size = config.data.batch_per_domain * len(split.train)
        # Training's loader is ahead by a few batches when an evaluation begins, so evaluation has its own.
        loader, other = (
            stack.enter_context(closing(make_loader(backend, index, config.data, size, runtime.device)))
            for size in (batch_size, 2 * batch_size)
        )
        evaluate = Evaluator(index, split, CachedLoader(other, config.data.cache_gb * 1e9), 2 * batch_size, runtime)
        batches = training_batches(config, index, split, loader, range(1, config.train.steps + 1))
        model = step.final_model
        validate = partial(evaluate, model, split.validation)
        with progress(config.train.steps) as display, closing(Trace(config, folder.trace)) as trace:
            outcome = fit(config.train, step, batches, validate, folder, display, trace)

        # The target is decoded for the first time here, with the choice made and the saved model read back.
        restore_weights(model, folder.model)
        result = {
            "method": config.method,
            "seed": config.seed,
            "sources": list(split.train),
            "target": config.data.target,
            "classes": split.classes,
            "selected_step": outcome.selected_step,
            "val_accuracy": outcome.validation.accuracy,
            "val_by_domain": outcome.validation.by_domain,
            "target_accuracy": evaluate(model, split.target).accuracy if split.target else None,
            "images_per_second": outcome.images_per_second,
            "backend": loader.name,
            "device": runtime.device.type,
            "device_name": runtime.device_name(),
            "precision": runtime.precision,
            "compiled": runtime.compiled,
            "cuda_graphs": runtime.cuda_graphs,
            "reused_scoring": bool(step.shared),
            "kernels": step.kernels,
            "world_size": 1,
            "synthetic_data": config.data.root == ROOT_NAME,
            "data_fingerprint": index.fingerprint(),
            "versions": _versions(),
        }
        return folder.finish(result)


def _find_data(config: Config) -> Index:
    if config.data.root is None:
        raise UserError("data.root is not set. Add data.root=FOLDER, a folder of <domain>/<class>/<image>.")
    return build_index(synthetic_root() if config.data.root == ROOT_NAME else config.data.root)


def _describe(config: Config, split: Split, step: Step, backend: str) -> None:
    sources = ", ".join(f"{name} ({len(rows):,})" for name, rows in split.train.items())
    log.info("%d classes; training on %s; target: %s", len(split.classes), sources, config.data.target or "none")
    runtime = step.runtime
    how = [runtime.precision, "compiled" if runtime.compiled else "eager", f"{backend} loader"]
    log.info("%s with %s on %s (%s)", config.method, config.model.name, runtime.device_name(), ", ".join(how))


def _versions() -> dict[str, str]:
    loaded = {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
    return {"python": platform.python_version(), **loaded}
