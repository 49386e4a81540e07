"""Captures the step as CUDA graphs, and trusts them only once they have done what the step does without them.

Every phase is captured at start-up, before a loader exists. DALI waits for the whole device from a thread of its own
whenever torch lets go of one of its buffers, and CUDA ends any capture during which that happens.
"""

import logging

from fastdg.common.errors import first_line
from fastdg.engine.plan import Phase
from fastdg.engine.trainer import Replay, Trainer
from fastdg.engine.trials import (
    State,
    Trial,
    begin,
    first_of_any_rank,
    outcome,
    restored,
    snapshot,
    tolerance_for,
    trial_batch,
)
from fastdg.methods.objective import needs_of
from fastdg.runtime.checks import agree
from fastdg.runtime.graphs import Graph, Recorder
from fastdg.runtime.ways import Problem

log = logging.getLogger(__name__)

CAPTURE = "a CUDA graph"
# The same kernels run both ways, but a weight's gradient is summed in no fixed order. Adam turns the rounding of a
# gradient near zero into a whole step, so the weights get more room than the moments and the metrics do.
TOLERANCES = {"metrics": 1e-3, "choices": 0.0, "weights": 0.3, "": 0.05}


def capture(trainer: Trainer, steps: range) -> None:
    """Leaves a graph in `trainer.graphs` for each phase of these steps, or says why not. The state stays as it is."""
    if not (trainer.runtime.cuda_graphs and steps):
        return
    if reason := why_not_capturable(trainer):
        level = logging.WARNING if trainer.config.train.cuda_graphs is True else logging.INFO
        log.log(level, "the step is not captured as a CUDA graph: %s", reason)
        return

    log.info("capturing the step as a CUDA graph")
    recorder = Recorder(trainer.runtime.device)
    with restored(trainer) as start:
        with recorder.on_own_stream():
            trials, expected = _run_without_graphs(trainer, steps, start)
        graphs, problem = _record(trainer, recorder, trials)
        if not (problem := first_of_any_rank(trainer, problem)):
            found = [outcome(trainer, trial, graphs[trial.phase]) for trial in trials]
            problem = first_of_any_rank(trainer, next(filter(None, map(_difference, found, expected)), None))
        if problem:
            trainer.runtime.ways.give_up(CAPTURE, problem)
        else:
            trainer.graphs.update(graphs)


def why_not_capturable(trainer: Trainer) -> str | None:
    config = trainer.config
    learner, name = trainer.learners["label"], config.objective.name
    if plugins := ["objective.name"] * config.objective.is_own + [key for key, _ in config.hooks_in_use]:
        return f"a replay would not run the Python of {plugins[0]}"
    for each, method in {name: learner.objective, **learner.addons}.items():
        if not needs_of(method).same_work:
            return f"the draws of {each} decide what work a step does"
    if config.train.micro_batch and not learner.is_mean_over_samples:
        return f"with train.micro_batch, {name} winds the random numbers back to run each part again"
    if config.train.profile and config.train.cuda_graphs == "auto":
        return "train.profile=true names the stages of the step, which a graph would hide"
    return None


def _run_without_graphs(trainer: Trainer, steps: range, start: State) -> tuple[list[Trial], list[State]]:
    """Two trials for each phase, with other batches, rates and weights, and what each one should give.

    They all run before any graph has taken its memory, so the check needs no more than training does.
    """
    starts, trials, outcomes = [start], [], []
    for phase, step in trainer.planner.phases(steps).items():
        for number in (0, 1):
            trials.append(Trial(phase, starts[number], trial_batch(trainer, step + number), is_first=number == 0))
            outcomes.append(outcome(trainer, trials[-1]))
            if len(starts) == 1:
                starts.append(snapshot(trainer))
    return trials, outcomes


def _record(trainer: Trainer, recorder: Recorder, trials: list[Trial]) -> tuple[dict[Phase, Replay], Problem | None]:
    graphs: dict[Phase, Replay] = {}
    try:
        for trial in trials[::2]:
            graphs[trial.phase] = Graph(recorder, trainer.compute, trial.batch.images, begin(trainer, trial))
    except Exception as error:  # the same code has just run, so it is the capture that it cannot bear
        return {}, Problem(first_line(error))
    return graphs, None


def _difference(found: State, expected: State) -> Problem | None:
    for kind in expected:
        if not agree(found[kind], expected[kind], tolerance_for(kind, TOLERANCES)):
            return Problem(f"a replay does not give the step's own result ({kind})", wrong_values=True)
    return None
