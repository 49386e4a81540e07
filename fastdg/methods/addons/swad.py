"""SWAD (Cha et al., NeurIPS 2021), algorithm 1: the mean of every step's weights across the valley of validation loss.

The valley begins at the first evaluation whose loss the next `converge` − 1 do not beat. Its level is `ratio` times
the mean of those losses. It ends at the last evaluation under that level, once `patience` in a row are above it.
"""

import logging
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor

from fastdg.config.fields import Needs, at_least, between, one_of
from fastdg.methods.addon import Addon, Final, Tensors
from fastdg.methods.ema import averaged
from fastdg.models.classifier import Classifier

log = logging.getLogger(__name__)


@dataclass
class Stretch:
    """Steps in a row, with the mean of their weights."""

    mean: list[Tensor]
    first: int
    last: int
    loss: float = 0.0  # on validation, after its last step
    evaluations: int = 0

    def __len__(self) -> int:
        return self.last - self.first + 1

    def extended(self, later: Self | None) -> Self:
        if later:
            torch._foreach_lerp_(self.mean, later.mean, len(later) / (len(self) + len(later)))
            self.last, self.loss, self.evaluations = later.last, later.loss, self.evaluations + later.evaluations
        return self


class SWAD(Addon):
    class Keys:
        enabled: bool = False
        converge: int = between(1, 16, default=3)
        patience: int = at_least(1, default=6)
        ratio: float = at_least(1, default=1.3)
        ratio_to: str = one_of("mean", "best")

    needs = Needs(
        also={
            "teacher.final=false, since they each name the model to keep": lambda run: not run.teacher.final,
            "train.retrain=false, since retraining leaves no images to validate on": lambda run: not run.train.retrain,
        }
    )
    presets = {"swad": {"swad.enabled": True}}
    order = 1

    def __init__(self, model: Classifier, hparams: Any) -> None:
        super().__init__(model, hparams)
        self.level: float | None = None
        self.valley: Stretch | None = None
        self.waiting: list[Stretch] = []  # evaluated, and not known to be in the valley
        self.current: Stretch | None = None  # since the last evaluation

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """They are looked up only once the model is on its device."""
        return {name: value.detach() for name, value in averaged(self.model).items()}

    @property
    def ended(self) -> bool:
        return bool(self.valley and self.waiting and self.waiting[0].evaluations >= self.hparams.patience)

    def after_step(self, step: int) -> None:
        weights = list(self._weights.values())
        if self.current:
            self.current.extended(Stretch(weights, step, step))
        else:
            self.current = Stretch([weight.clone() for weight in weights], step, step)

    def after_evaluation(self, loss: float) -> None:
        assert self.current is not None
        self.current.loss, self.current.evaluations = loss, 1
        arrived, self.current = [self.current], None
        if self.level is None:
            self.waiting = [*self.waiting, *arrived][-self.hparams.converge :]
            losses = [stretch.loss for stretch in self.waiting]
            if len(losses) < self.hparams.converge or losses[0] > min(losses):
                return
            self.level = self.hparams.ratio * (fmean(losses) if self.hparams.ratio_to == "mean" else losses[0])
            (self.valley, *arrived), self.waiting = self.waiting, []
        assert self.valley is not None
        for stretch in arrived:
            self.waiting = [self.waiting[0].extended(stretch) if self.waiting else stretch]
            if stretch.loss <= self.level:
                self.valley.extended(self.waiting.pop())

    def final(self, selected: Tensors, initial: Tensors | None) -> Final:
        """The valley. If the loss was still falling at the end, there is none, and the last stretch stands in."""
        stretch = self.valley or self.waiting[-1]
        if self.ended:
            last = self.waiting[0].last
            log.info("SWAD stopped at step %d, since the validation loss had stayed above %.4g", last, self.level)
        elif not self.valley:
            log.warning(
                "SWAD found no valley, and averages only steps %d to %d. Raise train.steps, or lower train.eval_every",
                *(stretch.first, stretch.last),
            )
        torch._foreach_copy_(list(self._weights.values()), stretch.mean)
        return Final(steps=[stretch.first, stretch.last])

    def state_dict(self) -> dict[str, Tensor]:
        stretches = {"valley": self.valley, "current": self.current}
        stretches |= {f"waiting.{number}": stretch for number, stretch in enumerate(self.waiting)}
        state = {} if self.level is None else {"level": torch.tensor(self.level, dtype=torch.float64)}
        for role, s in stretches.items():
            if s:
                state[f"{role}/span"] = torch.tensor([s.first, s.last, s.loss, s.evaluations], dtype=torch.float64)
                state |= {f"{role}/{name}": value for name, value in zip(self._weights, s.mean, strict=True)}
        return state

    def load_state_dict(self, state: Tensors) -> None:
        def stretch(role: str) -> Stretch | None:
            if f"{role}/span" not in state:
                return None
            first, last, loss, evaluations = state[f"{role}/span"].tolist()
            mean = [torch.empty_like(like).copy_(state[f"{role}/{name}"]) for name, like in self._weights.items()]
            return Stretch(mean, int(first), int(last), loss, int(evaluations))

        self.level = state["level"].item() if "level" in state else None
        self.valley, self.current = stretch("valley"), stretch("current")
        self.waiting = list(filter(None, (stretch(f"waiting.{number}") for number in range(self.hparams.converge))))
