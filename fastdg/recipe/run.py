"""One run, from its config to its result. Every rank runs this, and `ranks.from_first` marks what only one does."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from fastdg.common.errors import Stopped, TrainingError, UserError, is_out_of_memory
from fastdg.common.paths import user_path
from fastdg.config import Config
from fastdg.config.checks import as_given, flatten
from fastdg.config.plugin_files import Files, files_of, versions_of
from fastdg.config.sizing import with_keys
from fastdg.data.loading.loader import choose_backend
from fastdg.data.split import say_which
from fastdg.engine.output import Output, Progress, encode_lines
from fastdg.engine.rehearsal import rehearse
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer
from fastdg.recipe.advice import advise
from fastdg.recipe.auto import before_the_data
from fastdg.recipe.calibrating import calibrate_final_model
from fastdg.recipe.callbacks import Callbacks
from fastdg.recipe.final_model import select_final_model
from fastdg.recipe.inputs import Inputs, Loaders, find_inputs
from fastdg.recipe.outcome import describe, outcome, wilds_outcome
from fastdg.recipe.probing import probe
from fastdg.recipe.trace import traced
from fastdg.run.dashboards import RunInfo
from fastdg.run.formats import BEFORE_RETRAINING
from fastdg.run.model_file import restore_weights
from fastdg.run.run_folder import RunFolder
from fastdg.runtime.device import choose_runtime
from fastdg.runtime.driver import has_gpu
from fastdg.runtime.ranks import ALONE, Ranks
from fastdg.runtime.signals import Listener

log = logging.getLogger(__name__)

Result = dict[str, Any]  # what result.json holds
ShowProgress = Callable[[int], AbstractContextManager[Progress]]


@dataclass(frozen=True)
class Process:
    ranks: Ranks
    signals: Listener
    show_progress: ShowProgress


def train(config: Config, progress: ShowProgress, ranks: Ranks = ALONE) -> Result:
    """Every check comes before the first write."""
    try:
        _check_same_keys(config, ranks)
        if config.train.device != "cpu":
            has_gpu()  # refuses a wrong driver before the wait for an index
        return _run(config, Process(ranks, Listener(ranks), progress))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        now = config.train.micro_batch
        cure = f"Lower train.micro_batch from {now}" if now else "Set train.micro_batch, to 16 for example"
        raise TrainingError(
            f"out of memory. {cure}: a step then takes its images that many at a time, with the same result. "
            "Or lower data.batch_per_domain or data.cache_gb, set data.resident=false, and check that no other job is "
            "using the device."
        ) from None


def _run(config: Config, process: Process) -> Result:
    ranks, folder = process.ranks, RunFolder(user_path(str(config.out)))
    begun = ranks.from_first(lambda: folder.begun(config))
    config = before_the_data(config, begun)
    if not config.unsized:
        ranks.from_first(lambda: folder.finished_result(config))  # refuses other keys before the wait for an index
    inputs = find_inputs(config, folder, begun, ranks)
    config = inputs.config
    if finished := ranks.from_first(lambda: folder.finished_result(config, inputs.images)):
        further = "Choose" if config.tied_to_length else "Raise train.steps to go on, or choose"
        log.info("%s already holds this run, finished. %s another `out`", folder.path, further)
        return finished
    if config.data.split == "official":
        say_which(inputs.split)
    if not config.train.retrain:
        return _train(inputs, process, None)

    choosing = with_keys(config, {"train.retrain": False})
    choosing.out = str(folder.path / BEFORE_RETRAINING)
    earlier = _run(choosing, process)
    gc.collect()  # its models are in cycles, and the device needs the room
    log.info("training again from the start, for %d steps, on the validation images too", earlier["selected_step"])
    return _train(replace(inputs, split=inputs.split.for_retraining()), process, earlier)


def _train(inputs: Inputs, process: Process, earlier: Result | None) -> Result:
    """`earlier` is the run that selected the step, if this one trains again on the validation images too."""
    config, ranks = inputs.config, process.ranks
    backend = choose_backend(config.data.backend)
    plugins, versions = files_of(config), versions_of(config)  # as they are about to be loaded
    callbacks = Callbacks(config)
    trainer = _build_trainer(inputs, ranks, earlier)
    with ExitStack() as stack:
        _enter_folder(inputs, trainer, callbacks, plugins, stack)
        check_signals = stack.enter_context(process.signals.listening())
        stack.enter_context(_saying_if_stopped(trainer))
        for_step = start_up(trainer, trainer.steps_left)
        stack.callback(trainer.graphs.clear)  # NCCL waits, when it shuts down, for every graph to be gone
        loaders = Loaders(inputs, trainer, backend, for_step, check_signals, stack)
        on_line = [callbacks.add_line, lambda line: loaders.skipped.collect()]
        how = describe(inputs.split, trainer, loaders) | {"plugins": versions}
        batches = stack.enter_context(closing(traced(loaders.batches(trainer.steps_left), trainer, inputs.folder)))
        try:
            if trainer.needs_probe:
                probe(trainer, inputs.index, inputs.split, loaders.pooled_features)
            with process.show_progress(trainer.last_step) as progress:
                folder = inputs.folder if ranks.first else None
                data = inputs.images.digests | {"split": inputs.split.record, "plugins": versions}
                output = Output(config, data, folder, progress, on_line, loaders.record_target)
                trainer.fit(batches, None if earlier else loaders.validate, output)
            how["images_per_second"] = trainer.metrics.throughput.rate()
            how["averaged_steps"] = select_final_model(trainer, loaders.validate, output, earlier)
            restore_weights(trainer.final_model, trainer.selection.file)
            calibration = calibrate_final_model(inputs, trainer, loaders, output)
            how["temperature"] = calibration and calibration.temperature
            # The target is measured here, with every choice made and the saved model read back.
            on_target = loaders.measure_on_target(calibration.thresholds if calibration else None)
            how |= wilds_outcome(inputs, trainer, loaders, on_target)
            loaders.skipped.collect()
        except Stopped:
            loaders.skipped.collect()
            raise
        result = outcome(inputs, trainer, loaders, on_target, how)
        stored = ranks.from_first(lambda: inputs.folder.finish(result))
        callbacks.finish(stored)
        return stored


@contextmanager
def _saying_if_stopped(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        log.info("stopped by %s after step %d. Run the same command again to resume", stop.signal.name, trainer.step)
        trainer.runtime.ranks.from_each(None)  # once one rank has ended, torchrun gives the others only so long
        raise


def _build_trainer(inputs: Inputs, ranks: Ranks, earlier: Result | None) -> Trainer:
    began_in = ranks.from_first(inputs.folder.precision) or (earlier["precision"] if earlier else None)
    runtime = choose_runtime(inputs.config.train, ranks, began_in)
    runtime.ways.taken |= ranks.from_first(inputs.folder.ways)
    trainer = Trainer(inputs.config, inputs.split, runtime, ranks.from_first(inputs.seen))
    if earlier:
        trainer.last_step = earlier["selected_step"]
    rehearse(trainer)
    advise(inputs.config)
    return trainer


def _enter_folder(inputs: Inputs, trainer: Trainer, callbacks: Callbacks, plugins: Files, stack: ExitStack) -> None:
    """Locks the folder, and puts it and the trainer as they were at the newest checkpoint."""
    config, folder, ranks = inputs.config, inputs.folder, trainer.runtime.ranks
    ranks.from_first(lambda: stack.enter_context(folder.locked()))
    if checkpoint := ranks.from_first(lambda: folder.resume_point(config, inputs.images)):
        trainer.resume(checkpoint)
    if ranks.first:
        folder.begin(config, plugins, encode_lines(trainer.metrics.lines), trainer.selection.file or None)
        stack.callback(callbacks.close)
        callbacks.start(RunInfo(folder.path, flatten(asdict(config)), trainer.metrics.lines))


def _check_same_keys(config: Config, ranks: Ranks) -> None:
    ours = as_given(config)
    firsts = ranks.from_first(lambda: ours)
    for key in ours:
        if key != "out" and ours[key] != firsts.get(key):
            raise UserError(f"{key}={ours[key]} here, and {firsts.get(key)} on rank 0. Give every node the same keys.")
