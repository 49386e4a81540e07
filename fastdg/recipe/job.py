"""A run while it is under way. Every check comes before the first write."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property

from fastdg.common.atomic import write_atomically
from fastdg.common.errors import Stopped
from fastdg.config.checks import flatten
from fastdg.config.plugin_files import files_of, versions_of
from fastdg.config.presets import Settings
from fastdg.config.sizing import FROM_STEPS, set_keys, with_keys
from fastdg.config.spelling import as_argument
from fastdg.data.loading.loader import choose_backend
from fastdg.engine.record import encode_lines
from fastdg.engine.rehearsal import rehearse
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer
from fastdg.recipe.advice import advise
from fastdg.recipe.callbacks import Callbacks
from fastdg.recipe.inputs import Inputs, Result
from fastdg.recipe.judge import Judge
from fastdg.recipe.loaders import Loaders
from fastdg.recipe.twins import Twin, joined
from fastdg.run import Run
from fastdg.run.dashboards import RunInfo
from fastdg.run.formats import BEFORE_RETRAINING
from fastdg.runtime.device import choose_runtime
from fastdg.runtime.ranks import Ranks
from fastdg.runtime.signals import Listener

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    trainer: Trainer
    loaders: Loaders
    judge: Judge
    callbacks: Callbacks
    plugins: dict[str, str]  # their versions
    earlier: Result | None  # of the run that selected the step, if this one trains on the validation images too
    twins: list[Twin]

    @cached_property
    def untrained(self) -> Judge:
        """For as long as the backbone has not trained."""
        return self.judge.before_training(self.trainer.final_model)

    def replan(self, keys: Settings) -> None:
        """Changes the config in place, for the trainer and the checkpoints too. No step so far may depend on `keys`."""
        config = self.inputs.config
        if changed := {key: value for key, value in keys.items() if flatten(asdict(config))[key] != value}:
            shown = [as_argument(key, value) for key, value in changed.items() if key not in FROM_STEPS]
            log.info("auto now chose: %s", " ".join(shown))
            set_keys(config, changed)
            config.chosen = tuple(dict.fromkeys([*config.chosen, *changed]))
            self.trainer.shorten()
        if self.trainer.runtime.ranks.first:
            self.inputs.folder.write_config(config, list(config.chosen))

    def save_model(self, file: bytes) -> None:
        if self.trainer.runtime.ranks.first:
            write_atomically(self.inputs.folder.model, file)

    def at_start(self) -> tuple[float | None, float | None]:
        """Step 0's score if it was evaluated, and its accuracy if that is a probe's."""
        if self.earlier:
            return self.earlier["start_score"], self.earlier["probe_val_accuracy"]
        line = next((line for line in self.trainer.record.lines if line["step"] == 0), {})
        return line.get("val_score"), line.get("val_accuracy") if self.inputs.config.probe.enabled else None


@contextmanager
def opened(
    inputs: Inputs, others: list[Inputs], ranks: Ranks, signals: Listener, earlier: Result | None
) -> Iterator[Job]:
    """Locks the run's folder, and puts it and the trainer as they were at the newest checkpoint.

    `others` may become its twins.
    """
    config, folder, began = inputs.config, inputs.folder, time.monotonic()
    backend = choose_backend(config.data.backend)
    plugin_files, versions = files_of(config), versions_of(config)  # as they are about to be loaded
    callbacks = Callbacks(config)
    trainer = _build_trainer(inputs, ranks, earlier)
    has_teacher = trainer.learners["label"].teacher is not None
    others = [each for each in others if has_teacher or not each.config.teacher.final]
    twins = [Twin(each, trainer.record_for(each.config, each.seen())) for each in others]
    with ExitStack() as stack:
        ranks.from_first(lambda: stack.enter_context(folder.locked()))
        if checkpoint := ranks.from_first(lambda: folder.resume_point(config, inputs.images)):
            trainer.resume(checkpoint)
        if ranks.first:
            # Until the probe has decided, its plan and the steps' would not both fit into the time.
            planned = with_keys(config, {"train.steps": 0}) if inputs.pace.decides_at else config
            folder.begin(planned, plugin_files, encode_lines(trainer.record.lines), trainer.selection.file or None)
            stack.callback(callbacks.close)
            callbacks.start(RunInfo(folder.path, flatten(asdict(config)), trainer.record.lines))
        twins = list(joined(twins, trainer, stack))
        check_signals, loaders = stack.enter_context(signals.listening()), None
        try:
            for_step = start_up(trainer, trainer.steps_left)
            stack.callback(trainer.graphs.clear)  # NCCL waits, when it shuts down, for every graph to be gone
            loaders = Loaders(inputs, trainer, backend, for_step, check_signals, stack)
            job = Job(inputs, trainer, loaders, Judge(inputs, trainer, loaders), callbacks, versions, earlier, twins)
            if config.probe.enabled and trainer.is_new:
                _ = job.untrained  # it may compile
            inputs.pace.leave_out(time.monotonic() - began)
            yield job
        except Stopped as stop:
            if loaders:
                loaders.skipped.collect()
            log.info(
                "stopped by %s after step %d. Run the same command again to resume", stop.signal.name, trainer.step
            )
            ranks.from_each(None)  # once one rank has ended, torchrun gives the others only so long
            raise


def _build_trainer(inputs: Inputs, ranks: Ranks, earlier: Result | None) -> Trainer:
    began_in = ranks.from_first(inputs.folder.precision) or (earlier["precision"] if earlier else None)
    runtime = choose_runtime(inputs.config.train, ranks, began_in)
    runtime.ways.taken |= ranks.from_first(inputs.folder.ways)
    trainer = Trainer(inputs.config, inputs.split, runtime, ranks.from_first(inputs.seen))
    if earlier:
        trainer.last_step = earlier["selected_step"]
        lines = ranks.from_first(lambda: Run(inputs.folder.path / BEFORE_RETRAINING).metrics)
        for addon in trainer.addons:
            addon.retrace({line["step"]: line["val_loss"] for line in lines if line["step"] and "val_loss" in line})
    rehearse(trainer)
    advise(inputs.config)
    return trainer
