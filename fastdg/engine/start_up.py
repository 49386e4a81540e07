"""Readies a trainer for its first step: checks the compiled step, captures it, and finds the memory that it needs."""

import logging
from typing import Any

from fastdg.engine.capture import capture
from fastdg.engine.compiled_passes import choose_passes
from fastdg.engine.trainer import Trainer
from fastdg.engine.trials import State, Trial, outcome, restored, trial_batch
from fastdg.runtime.memory import working_memory

log = logging.getLogger(__name__)


def start_up(trainer: Trainer, steps: range) -> int:
    """Gives the bytes of a GPU that each of these steps will ask for. The trainer's state stays as it is.

    No loader may exist yet: its threads must not use the device during a capture.
    """
    if not steps:
        return 0
    if trainer.runtime.compiled:
        log.info("compiling the step")
        with restored(trainer) as start:
            choose_passes(trainer, _fullest_trial(trainer, steps, start))
    capture(trainer, steps)
    if trainer.graphs or trainer.runtime.device.type != "cuda":  # a graph holds on to its memory
        return 0
    with restored(trainer) as start:
        trial = _fullest_trial(trainer, steps, start)
        return working_memory(lambda: outcome(trainer, trial), trainer.runtime.device)


def _fullest_trial(trainer: Trainer, steps: range, start: State) -> Trial:
    """Of the last phase, in which the warm-ups are over."""
    phases = trainer.planner.phases(steps)
    phase, step = max(phases.items(), key=lambda each: (not each[0].head_only, each[0][1:3], -each[1]))
    step = max(step, trainer.config.method_warmup + 1)
    later: set[Any] = set(map(trainer.learners["label"].objective.phase_of, [step, *range(step, steps.stop)]))
    return Trial(phase._replace(of_method=max(later)), start, trial_batch(trainer, step), is_first=True)
