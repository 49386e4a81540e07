"""One run, from its config to its result. Every rank runs this, and `ranks.from_first` marks what only one does."""

import logging
import platform
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import Any

from fastdg.config import Config
from fastdg.config.checks import flatten
from fastdg.data.bad_files import BadFiles
from fastdg.data.cache import CachedLoader
from fastdg.data.loader import Loader, choose_backend
from fastdg.data.split import Split, split_index
from fastdg.data.synthetic import ROOT_NAME
from fastdg.engine.advice import advise
from fastdg.engine.allocator import keep_freed_memory
from fastdg.engine.batches import training_batches
from fastdg.engine.evaluation import Evaluator
from fastdg.engine.inputs import SkippedFiles, find_data
from fastdg.engine.loop import Progress, fit
from fastdg.engine.record import Record
from fastdg.engine.runtime import choose_runtime
from fastdg.engine.signals import stop_on_signals
from fastdg.engine.step import Step
from fastdg.engine.trace import Trace
from fastdg.errors import Stopped, TrainingError, UserError, is_out_of_memory
from fastdg.paths import user_path
from fastdg.ranks import ALONE, Ranks
from fastdg.results.differences import fingerprint
from fastdg.results.model_file import restore_weights
from fastdg.results.run_folder import RunFolder

log = logging.getLogger(__name__)

ShowProgress = Callable[[int], AbstractContextManager[Progress]]

LIBRARIES = ("fastdg", "torch", "torchvision", "timm", "kornia", "triton", "nvidia.dali")


def train(config: Config, progress: ShowProgress, ranks: Ranks = ALONE) -> dict[str, Any]:
    """Returns what result.json holds. Every check comes before the first write."""
    try:
        return _train(config, progress, ranks)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        now = config.train.micro_batch
        cure = f"Lower train.micro_batch from {now}" if now else "Set train.micro_batch, to 16 for example"
        raise TrainingError(
            f"out of memory. {cure}: a step then takes its images that many at a time, with the same result. "
            "Or lower data.cache_gb, and check that no other job is using the device."
        ) from None


def _train(config: Config, progress: ShowProgress, ranks: Ranks) -> dict[str, Any]:
    _check_same_keys(config, ranks)
    folder = RunFolder(user_path(str(config.out)))
    ranks.from_first(lambda: folder.finished_result(config))  # refuses other keys before the wait for an index
    index = ranks.from_first(lambda: find_data(config.data, folder))
    images = index.contents(with_parts=config.data.split == "official")
    if finished := ranks.from_first(lambda: folder.finished_result(config, images)):
        log.info(
            "%s already holds this run, finished. Raise train.steps to go on, or choose another `out`", folder.path
        )
        return finished

    split = split_index(index, config.data, config.seed)
    backend = choose_backend(config.data.backend)
    runtime = choose_runtime(config.train, ranks)
    if runtime.device.type == "cpu":
        keep_freed_memory()
    step = Step(config, split, runtime)
    advise(config)
    how = _describe(config, split, step, backend)

    with ExitStack() as stack:
        ranks.from_first(lambda: stack.enter_context(folder.locked()))
        record = stack.enter_context(closing(Record(config, images, step, folder if ranks.first else None)))
        record.begin(ranks.from_first(lambda: folder.resume_point(config, images)))
        check_signals = stack.enter_context(stop_on_signals(ranks))
        skipped = SkippedFiles(BadFiles(index, config.data), ranks, record.folder)
        stack.callback(skipped.write)  # when there are too many, the list is what the user needs

        # Training's loader is ahead by a few batches when an evaluation begins, so evaluation has its own.
        loader, other = (
            stack.enter_context(closing(Loader(backend, index, config.data, size, runtime.device, skipped.bad)))
            for size in (len(step.share), step.inference_batch)
        )
        cached = CachedLoader(other, config.data.cache_gb * 1e9)
        evaluate = Evaluator(index, split, cached, step.inference_batch, runtime, check_signals)
        validate = partial(evaluate, step.final_model, split.validation)
        steps = range(record.step + 1, config.train.steps + 1)
        batches = training_batches(config, index, split, loader, steps, runtime.ranks)
        trace = Trace(config, steps, folder.trace if ranks.first else None)
        try:
            with progress(config.train.steps) as display, closing(trace):
                fit(record, batches, validate, skipped, check_signals, display, trace)
            rate, selection = record.throughput.rate(), record.selection
            assert selection is not None  # the last step is always evaluated

            # The target is decoded for the first time here, with the choice made and the saved model read back.
            restore_weights(step.final_model, selection.model)
            on_target = evaluate(step.final_model, split.target) if split.target else None
            skipped.collect()
        except Stopped as stop:
            skipped.collect()
            record.save_checkpoint()
            log.info("stopped by %s after step %d. Run the same command again to resume", stop.signal.name, record.step)
            ranks.from_each(None)  # once one rank has ended, torchrun gives the others only so long
            raise

        result = {
            "method": config.method,
            "seed": config.seed,
            "sources": list(split.train),
            "target": config.data.target,
            "classes": split.classes,
            "steps": config.train.steps,
            "selected_step": selection.step,
            "val_accuracy": selection.validation.accuracy,
            "val_by_domain": selection.validation.by_domain,
            "target_accuracy": on_target and on_target.accuracy,
            "target_by_domain": on_target.by_domain if on_target else {},
            "images_per_second": rate,
            **how | {"backend": loader.name},
            "world_size": ranks.count,
            "layout": index.layout,
            "official_split": split.official,
            "skipped_files": len(skipped.lines),
            "synthetic_data": config.data.root == ROOT_NAME,
            "data_fingerprint": fingerprint(images),
            "versions": _versions(),
            "images": dict(sorted(skipped.bad.sizes.items())),
            "val_by_class": selection.validation.by_class,
            "target_by_class": on_target.by_class if on_target else {},
            "wider_by_operation": record.choices.state()["by_operation"],
        }
        return ranks.from_first(lambda: folder.finish(result))


def _check_same_keys(config: Config, ranks: Ranks) -> None:
    ours = flatten(asdict(config))
    firsts = ranks.from_first(lambda: ours)
    for key in ours:
        if key != "out" and ours[key] != firsts.get(key):
            raise UserError(f"{key}={ours[key]} here, and {firsts.get(key)} on rank 0. Give every node the same keys.")


def _describe(config: Config, split: Split, step: Step, backend: str) -> dict[str, Any]:
    """Says what is about to run, after any fallback, and returns that for result.json."""
    runtime = step.runtime
    how = {
        "backend": backend,
        "device": runtime.device.type,
        "device_name": runtime.device_name(),
        "precision": runtime.precision,
        "compiled": runtime.compiled,
        "cuda_graphs": runtime.cuda_graphs,
        "reused_scoring": bool(step.shared),
        "kernels": step.kernels,
    }
    sources = ", ".join(f"{name} ({len(rows):,})" for name, rows in split.train.items())
    log.info("%d classes; training on %s; target: %s", len(split.classes), sources, ", ".join(split.target) or "none")
    words = [runtime.precision, "compiled" if runtime.compiled else "eager", f"{backend} loader"]
    words += [f"{runtime.ranks.count} processes"] * (runtime.ranks.count > 1)
    log.info("%s with %s on %s (%s)", config.method, config.model.name, runtime.device_name(), ", ".join(words))
    for number, theirs in enumerate(runtime.ranks.from_each(how)):
        if unlike := [f"{name}={value}" for name, value in theirs.items() if value != how[name]]:
            log.warning("unlike rank 0, rank %d runs with %s", number, ", ".join(unlike))
    return how


def _versions() -> dict[str, str]:
    loaded = {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
    return {"python": platform.python_version(), **loaded}
