"""Steps on made-up images, which the checks at start-up take in two ways and compare."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fastdg.data.loading.batches import Batch
from fastdg.engine.plan import Phase, Plan
from fastdg.engine.trainer import Replay, Trainer
from fastdg.runtime.checks import trial_images
from fastdg.runtime.ways import Problem

State = dict[str, Tensor]

SAMPLED = 1024  # values of each tensor that are compared
TRIAL_LOSS_SCALE = 64.0  # low enough for fp16 not to skip the update that is to be compared


class Trial(NamedTuple):
    phase: Phase
    start: State
    batch: Batch
    is_first: bool  # a second trial has another rate, and a teacher that is no copy


def trial_batch(trainer: Trainer, step: int) -> Batch:
    config, shard = trainer.config, trainer.shard
    images = trial_images(shard.total, config.data.image_size, seed=step)[shard.rows]
    classes = min(len(trainer.final_model.classes), max(2, shard.total // 4))  # few, so that each has a covariance
    labels = torch.randint(classes, (shard.total,), generator=torch.Generator().manual_seed(step))
    if config.data.multilabel or config.distill.teacher:
        labels = torch.nn.functional.one_hot(labels, len(trainer.final_model.classes)).float()
    domains = torch.arange(shard.total) // config.data.batch_per_domain
    return Batch(step, images.contiguous().to(trainer.runtime.device), labels[shard.rows], domains[shard.rows], shard)


def snapshot(trainer: Trainer) -> State:
    return {name: value.to("cpu", copy=True) for name, value in trainer.state_dict().items()}


@contextmanager
def restored(trainer: Trainer) -> Iterator[State]:
    """Gives the state for trials to start from. Afterwards the trainer is as it was."""
    before = snapshot(trainer)
    yield before | ({"loss_scale/scale": torch.tensor(TRIAL_LOSS_SCALE)} if trainer.scaler.is_enabled() else {})
    if not trainer.graphs:  # a step that failed may have left the old one in the middle of its work
        trainer.scaler = torch.amp.GradScaler(trainer.runtime.device.type, enabled=trainer.scaler.is_enabled())
    trainer.load_state_dict(before)


@contextmanager
def spare_objective(trainer: Trainer) -> Iterator[None]:
    """Another instance of a user's objective, which may keep values that no checkpoint holds."""
    learner = trainer.learners["label"]
    real = learner.objective, learner.own_optimizers
    if trainer.config.objective.is_own:
        learner.objective = learner.new_objective()
        learner.own_optimizers = learner.optimizers_for(learner.objective)
    try:
        yield
    finally:
        learner.objective, learner.own_optimizers = real


def begin(trainer: Trainer, trial: Trial) -> Plan:
    """Puts the trainer in the trial's state, and plans a step of the trial's phase."""
    held = trainer.state_dict()  # the classifier's optimiser has no moments for a spare objective
    trainer.load_state_dict({name: value for name, value in trial.start.items() if name in held})
    plan, _ = trainer.planner.plan(trial.batch)
    noise = plan.noise if trial.phase.noisy else None
    if noise:
        noise = noise._replace(update_from=trainer.learners["label"].window if trial.phase.updates_covariance else 0)
    # The schedule may give next to nothing here, or the same rate twice.
    rates = torch.tensor(trainer.planner.full_rates) / (1 if trial.is_first else 2)
    is_copy = torch.tensor(trial.is_first)
    plan = plan._replace(head_only=trial.phase.head_only, method_phase=trial.phase.of_method)
    return plan._replace(noise=noise, rates=rates, teacher_is_copy=is_copy)


def outcome(trainer: Trainer, trial: Trial, replay: Replay | None = None) -> State:
    """What the step gives, and how far it moves each kind of tensor."""
    moves = defaultdict(list)
    with spare_objective(trainer):
        totals = trainer.launch(trial.batch.images, begin(trainer, trial), replay)
        for name, after in trainer.state_dict().items():
            sample, before = _sample(after), trial.start[name]
            moves[_kind(name)].append(sample - _sample(before) if before.shape == after.shape else sample)
    given = {"metrics": totals.values[: len(totals.names)].cpu(), "choices": totals.chose_wider.cpu()}
    return given | {kind: torch.cat(parts) for kind, parts in moves.items()}


def tolerance_for(kind: str, tolerances: Mapping[str, float]) -> float:
    """`tolerances` go by the last word of a kind, and have one for all the others under ""."""
    return tolerances.get(kind.rpartition("/")[2], tolerances[""])


def first_of_any_rank(trainer: Trainer, problem: Problem | None) -> Problem | None:
    """All the ranks take a way, or none does."""
    return next(filter(None, trainer.runtime.ranks.from_each(problem)), None)


def _kind(name: str) -> str:
    """Such as label/teacher/weights, label/optimizer/exp_avg or label/sfa/window."""
    subject, part, *rest = name.split("/")
    if part in ("optimizer", "optimizers", "sfa"):
        return f"{subject}/{part}/{rest[-1]}"
    if name.endswith(("running_mean", "running_var", "num_batches_tracked")):
        return f"{subject}/{part}/{name.rpartition('.')[2]}"
    return f"{subject}/{part}" if part == "scoring" or not rest else f"{subject}/{part}/weights"


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.flatten()
    return values[:: len(values) // SAMPLED | 1].cpu().double()  # an odd stride meets every column
