"""Captures the step as CUDA graphs, and trusts them only once they have done what the step does without them.

Every phase is captured at start-up, before a loader exists. DALI waits for the whole device from a thread of its own
whenever torch lets go of one of its buffers, and CUDA ends any capture during which that happens.
"""

import logging
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from fastdg.common.errors import first_line
from fastdg.data.loading.batches import Batch
from fastdg.methods.objective import is_capturable
from fastdg.runtime.checks import agree, trial_images
from fastdg.runtime.graphs import Graph, Recorder
from fastdg.training.plan import Phase, Plan
from fastdg.training.trainer import Replay, Trainer

log = logging.getLogger(__name__)

State = dict[str, Tensor]

SAMPLED = 1024  # values of each tensor that are compared
TRIAL_LOSS_SCALE = 64.0  # low enough for fp16 not to skip the update that is to be compared
# The same kernels run both ways, but a weight's gradient is summed in no fixed order. Adam turns the rounding of a
# gradient near zero into a whole step, so the weights get more room than the moments and the metrics do.
TOLERANCES = {"metrics": 1e-3, "choices": 0.0, "model": 0.3, "objective": 0.3, "teacher": 0.3}
TOLERANCE = 0.05


class Trial(NamedTuple):
    phase: Phase
    start: State
    batch: Batch
    is_first: bool  # of its phase's two


def capture(trainer: Trainer, steps: range) -> None:
    """Leaves a graph in `trainer.graphs` for each phase of these steps, or says why not. The state stays as it is."""
    if not (trainer.runtime.cuda_graphs and steps):
        return
    if reason := why_not_capturable(trainer):
        level = logging.WARNING if trainer.config.train.cuda_graphs is True else logging.INFO
        log.log(level, "the step is not captured as a CUDA graph: %s", reason)
        return

    log.info("capturing the step as a CUDA graph")
    start, recorder = snapshot(trainer), Recorder(trainer.runtime.device)
    with recorder.on_own_stream():
        trials, expected = _run_without_graphs(trainer, steps, start)
    graphs, problem = _record(trainer, recorder, trials)
    if not (problem := _first_of_any_rank(trainer, problem)):
        found = [_outcome(trainer, trial, graphs[trial.phase]) for trial in trials]
        problem = _first_of_any_rank(trainer, next(filter(None, map(_difference, found, expected)), None))

    if problem:
        log.warning("the step is not captured as a CUDA graph, and will be slower: %s", problem)
        # A capture that failed may have left the old one in the middle of a step.
        trainer.scaler = torch.amp.GradScaler(trainer.runtime.device.type, enabled=trainer.scaler.is_enabled())
    else:
        trainer.graphs.update(graphs)
    trainer.load_state_dict(start)


def why_not_capturable(trainer: Trainer) -> str | None:
    config = trainer.config
    if trainer.learners["label"].has_own_update:
        return f"a replay would not run the Python of {config.objective.name}'s own update"
    if not is_capturable(trainer.learners["label"].objective):
        what = "may depend" if config.objective.is_own else "depends"
        return f"{config.objective.name} {what} on the step's number, or on what the host draws during the step"
    if config.hooks_in_use:
        return f"a replay would not run the Python of {config.hooks_in_use[0][0]}"
    if config.objective.name != "erm" and config.train.micro_batch:
        return f"with train.micro_batch, {config.objective.name} winds the random numbers back to run each part again"
    if config.train.profile and config.train.cuda_graphs == "auto":
        return "train.profile=true names the stages of the step, which a graph would hide"
    return None


def _run_without_graphs(trainer: Trainer, steps: range, start: State) -> tuple[list[Trial], list[State]]:
    """Two trials for each phase, with other batches, rates and weights, and what each one should give.

    They all run before any graph has taken its memory, so the check needs no more than training does.
    """
    if trainer.scaler.is_enabled():
        start = start | {"loss_scale/scale": torch.tensor(TRIAL_LOSS_SCALE)}
    starts, trials, outcomes = [start], [], []
    for phase, step in trainer.planner.phases(steps).items():
        for number in (0, 1):
            trials.append(Trial(phase, starts[number], trial_batch(trainer, step + number), is_first=number == 0))
            outcomes.append(_outcome(trainer, trials[-1], None))
            if len(starts) == 1:
                starts.append(snapshot(trainer))
    return trials, outcomes


def _record(trainer: Trainer, recorder: Recorder, trials: list[Trial]) -> tuple[dict[Phase, Replay], str | None]:
    graphs: dict[Phase, Replay] = {}
    try:
        for trial in trials[::2]:
            graphs[trial.phase] = Graph(recorder, trainer.compute, trial.batch.images, _begin(trainer, trial))
    except Exception as error:  # the same code has just run, so it is the capture that it cannot bear
        return {}, first_line(error)
    return graphs, None


def trial_batch(trainer: Trainer, step: int) -> Batch:
    config, shard = trainer.config, trainer.shard
    images = trial_images(shard.total, config.data.image_size, seed=step)[shard.rows]
    classes = min(len(trainer.final_model.classes), max(2, shard.total // 4))  # few, so that each has a covariance
    labels = torch.randint(classes, (shard.total,), generator=torch.Generator().manual_seed(step))
    if config.data.multilabel:
        labels = torch.nn.functional.one_hot(labels, len(trainer.final_model.classes)).float()
    domains = torch.arange(shard.total) // config.data.batch_per_domain
    return Batch(step, images.contiguous().to(trainer.runtime.device), labels[shard.rows], domains[shard.rows], shard)


def _begin(trainer: Trainer, trial: Trial) -> Plan:
    """Puts the trainer in the trial's state, and plans a step of the trial's phase."""
    trainer.load_state_dict(trial.start)
    plan, _ = trainer.planner.plan(trial.batch)
    noise = plan.noise if trial.phase.noisy else None
    if noise:
        noise = noise._replace(update_from=trainer.learners["label"].window if trial.phase.updates_covariance else 0)
    # The schedule may give next to nothing here, or the same rate twice.
    rates = torch.tensor(trainer.planner.full_rates) / (1 if trial.is_first else 2)
    is_copy = torch.tensor(trial.is_first)
    return plan._replace(head_only=trial.phase.head_only, noise=noise, rates=rates, teacher_is_copy=is_copy)


def _outcome(trainer: Trainer, trial: Trial, replay: Replay | None) -> State:
    """What the step gives, and how far it moves each kind of tensor."""
    totals = trainer.launch(trial.batch.images, _begin(trainer, trial), replay)
    moves = defaultdict(list)
    for name, after in trainer.state_dict().items():
        sample, before = _sample(after), trial.start[name]
        moves[_kind(name)].append(sample - _sample(before) if before.shape == after.shape else sample)
    given = {"metrics": totals.values[: len(totals.names)].cpu(), "choices": totals.chose_wider.cpu()}
    return given | {kind: torch.cat(parts) for kind, parts in moves.items()}


def _difference(found: State, expected: State) -> str | None:
    for kind in expected:
        if not agree(found[kind], expected[kind], TOLERANCES.get(kind.rpartition("/")[2], TOLERANCE)):
            return f"a replay does not give the step's own result ({kind})"
    return None


def _kind(name: str) -> str:
    """Such as label/teacher, label/optimizer/exp_avg or label/sfa/window."""
    task, part, *rest = name.split("/")
    if part in ("optimizer", "sfa"):
        return f"{task}/{part}/{rest[-1]}"
    is_statistic = name.endswith(("running_mean", "running_var", "num_batches_tracked"))
    return f"{task}/{part}/{name.rpartition('.')[2]}" if is_statistic else f"{task}/{part}"


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.flatten()
    return values[:: len(values) // SAMPLED | 1].cpu().double()  # an odd stride meets every column


def snapshot(trainer: Trainer) -> State:
    return {name: value.to("cpu", copy=True) for name, value in trainer.state_dict().items()}


def _first_of_any_rank(trainer: Trainer, problem: str | None) -> str | None:
    """All the ranks replay, or none does."""
    return next(filter(None, trainer.runtime.ranks.from_each(problem)), None)
