"""DCAug (Aminbeidokhti et al., WACV 2024): train each sample on whichever of its two views has the higher reward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.select import check_select, fused_select
from fastdg.models.task import task_for
from fastdg.runtime.ranks import Shard

Subject = Literal["label", "domain"]  # what a classifier predicts


class Scores(NamedTuple):
    """What one model says of both views. A reward gets the student's and the teacher's.

    Attributes:
        logits: `[2, B, C]`, with the weak view first.
        labels: `[B]`. They are the classes, or the domains for a model that predicts the domain. With
            `data.multilabel`, the classes are `[B, C]`, and 1 for each class that an image has.
    """

    logits: Tensor
    labels: Tensor

    def cross_entropy(self) -> Tensor:
        """The loss of each view of each image, `[2, B]`."""
        logits, labels = self.logits.float().flatten(0, 1), torch.cat([self.labels, self.labels])
        return task_for(labels.ndim == 2).loss(logits, labels, "none").view(2, -1)


def reward(student: Scores, teacher: Scores, lam: float) -> Tensor:
    """Equations 2 to 6: a view is worth more if the student finds it hard and the teacher still recognises it."""
    diversity = student.cross_entropy()
    consistency = teacher.cross_entropy()
    return (1 - lam) * diversity - lam * consistency


Reward = Callable[[Scores, Scores, float], Tensor]


def choose(
    weak: Tensor, wider: Tensor, student: Scores, teacher: Scores, lam: float, own_reward: Reward | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Equation 1: the wider view, unless the weak one's reward is higher. Gives the images, the choices and R."""
    rewards = (own_reward or reward)(student, teacher, lam)
    chose_wider = rewards[1] >= rewards[0]
    return of_chosen_view(chose_wider, wider, weak), chose_wider, rewards


def uses_kernel(device: torch.device) -> bool:
    """A GPU does `choose` in one Triton kernel, but only while that kernel agrees with the equations above."""
    return use_triton(check_select, device, choose, Scores)


@torch.no_grad()
def select_views(
    weak: Tensor,
    wider: Tensor,
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    lam: float,
    *,
    teacher_labels: Tensor | None = None,
    per_sample: bool = True,
    own_reward: Reward | None = None,
    shard: Shard | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses between two views of each image, as DCAug does.

    Args:
        weak: The weak views, `[B, …]`.
        wider: The wider views, with the same shape and type.
        student_logits: The student's logits for both views, `[2, B, C]`, with the weak view first.
        teacher_logits: The teacher's logits, in the same form.
        labels: The classes, `[B]`. For images with several labels it is `[B, C]`, with 1 for each class that is
            present, and the loss is then the binary cross-entropy.
        lam: λ, from 0 to 1. A higher value trusts the teacher more, and rejects more extreme views.
        teacher_labels: The teacher's own labels, if the two models predict different things.
        per_sample: If false, the first image's choice holds for the whole batch. The logits and the labels may then
            be those of the first image alone.
        own_reward: A function to use in place of the paper's reward, as `hooks.reward` names one.
        shard: Which rows of the batch these are, when `fastdg train` has split it over processes.

    Returns:
        The images to train on, and `chose_wider`, a boolean for each of them.
    """
    student = _scores(student_logits, labels)
    teacher = _scores(teacher_logits, labels if teacher_labels is None else teacher_labels)
    count = 1 if not per_sample and student.labels.shape[:1] == (1,) else len(weak)
    _check_arguments(weak, wider, student, teacher, lam, count)
    scored = weak[:count], wider[:count]
    if own_reward is None and student.labels.ndim == teacher.labels.ndim == 1 and uses_kernel(weak.device):
        images, chose_wider, _ = fused_select(*scored, student, teacher, lam)
    else:
        images, chose_wider, _ = choose(*scored, student, teacher, lam, own_reward)
    if per_sample:
        return images, chose_wider
    if shard is not None:
        # An operation may change nothing. That tie must not be left to rounding when a whole batch hangs on it.
        own = chose_wider[:1] | (weak[0] == wider[0]).all()
        chose_wider = shard.ranks.shard(shard.ranks.count).gather(own.float()).bool()  # rank 0 has the first image
    chose_wider = chose_wider[:1].repeat(len(weak))
    return of_chosen_view(chose_wider, wider, weak), chose_wider


class Scorer(NamedTuple):
    """Names the model behind one term of the reward: a subject's classifier, or that classifier's moving average."""

    subject: Subject
    averaged: bool

    @property
    def part(self) -> str:
        """Its name in a checkpoint."""
        return "teacher" if self.averaged else "model"


# The diversity term's scorer, then the consistency term's: the four rows of the paper's table 4.
SCORERS = {
    "label": (Scorer("label", averaged=False), Scorer("label", averaged=True)),
    "domain": (Scorer("domain", averaged=False), Scorer("domain", averaged=True)),
    "mixed": (Scorer("domain", averaged=False), Scorer("label", averaged=False)),
    "mixed_ema": (Scorer("domain", averaged=True), Scorer("label", averaged=True)),
}


@dataclass(frozen=True)
class DCAug:
    """A run's two scoring models and its settings."""

    models: Mapping[Scorer, Callable[[Tensor], Tensor]]  # in eval mode, the student's place first
    lam: float
    per_sample: bool
    own_reward: Reward | None = None
    scored: int | None = None  # how many of a step's first images need scores, if not all

    @property
    def scores_labels(self) -> bool:
        return any(scorer.subject == "label" for scorer in self.models)

    @torch.no_grad()
    def score(
        self,
        weak: Tensor,
        wider: Tensor,
        labels: Tensor,
        domains: Tensor,
        teacher_is_copy: Tensor,
        frozen_features: Tensor | None = None,
    ) -> tuple[Scores, Scores]:
        """`teacher_is_copy` is a bool on the device, true while a teacher still has its student's very weights.

        If the models of the classes begin above a frozen part, `frozen_features` is what it gives for both views.
        """
        both = torch.cat([weak, wider])
        inputs = {"label": both if frozen_features is None else frozen_features, "domain": both}
        first, second = self.models
        student, teacher = (
            model(inputs[scorer.subject]).unflatten(0, (2, -1)) for scorer, model in self.models.items()
        )
        if first.subject == second.subject:
            # At λ = 0.5 a copy makes every reward 0, and rounding must not break those ties.
            teacher = torch.where(teacher_is_copy, student, teacher)
        truth = {"label": labels, "domain": domains}
        return Scores(student, truth[first.subject]), Scores(teacher, truth[second.subject])


def of_chosen_view(chose_wider: Tensor, wider: Tensor, weak: Tensor) -> Tensor:
    return torch.where(chose_wider.view(-1, *[1] * (weak.ndim - 1)), wider, weak)


def _scores(logits: Tensor, labels: Tensor) -> Scores:
    return Scores(logits, labels.float() if labels.ndim == 2 else labels.long())


def _check_arguments(weak: Tensor, wider: Tensor, student: Scores, teacher: Scores, lam: float, count: int) -> None:
    if (weak.shape, weak.dtype) != (wider.shape, wider.dtype):
        raise ValueError(
            f"the two views differ: {weak.dtype} {list(weak.shape)} against {wider.dtype} {list(wider.shape)}"
        )
    if not 0 <= lam <= 1:
        raise ValueError(f"lam must be from 0 to 1, not {lam}")
    for logits, labels in (student, teacher):
        if logits.ndim != 3 or logits.shape[:2] != (2, count) or labels.shape not in ((count,), logits.shape[1:]):
            raise ValueError(
                f"{len(weak)} images need logits [2, {count}, C] and labels [{count}], "
                f"not {list(logits.shape)} and {list(labels.shape)}"
            )
