"""ERM++ (Teterwak et al., WACV 2025), as its authors gave it to DomainBed: ERM, trained with more care.

The head trains alone at first, and then a new optimiser trains everything, with live batch norm. What is validated and
saved is the plain mean of the weights since `average_from`. The rate falls to a tenth whenever two evaluations in a row
fail to lower that mean's loss, and the third time, the run ends. Retraining repeats those rates on all the images.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastdg.config.fields import Needs, at_least, positive
from fastdg.methods.addon import Addon, Tensors
from fastdg.methods.ema import EMA
from fastdg.models.classifier import Classifier

log = logging.getLogger(__name__)

FACTOR, PATIENCE, LEAST_GAIN = 0.1, 1, 1e-4  # those of torch's ReduceLROnPlateau, as the authors set it up
PLATEAUS = 3


class ERMPlusPlus(Addon):
    class Keys:
        enabled: bool = False
        average_from: int = at_least(1, default=600)
        head_lr: float | None = positive(None)

    needs = Needs(
        also={
            "teacher.final=true, since its average takes the teacher's place": lambda run: run.teacher.final,
            "dcaug.reward=none, since DCAug needs the usual teacher": lambda run: run.dcaug.reward == "none",
        }
    )
    presets = {
        "erm++": {
            "erm_plus_plus.enabled": True,
            "teacher.final": True,
            "train.head_warmup": 501,  # the authors' 500 counts from 0
            "train.retrain": True,
            "model.freeze_bn": False,
            "data.replacement": False,
        }
    }
    order = 5

    def __init__(self, model: Classifier, hparams: Any) -> None:
        super().__init__(model, hparams)
        self.step, self.best, self.misses = 0, math.inf, 0
        self.plateaus: list[int] = []  # the steps at which they were found
        self._training_mean: Classifier | None = None

    def plan_step(self, step: int) -> dict[str, float]:
        """The mean begins with the weights that the step `average_from` starts from."""
        return {"student's share": 1 / max(1, step - self.hparams.average_from + 2)}

    def average(self, teacher: EMA, images: Tensor, planned: Tensors) -> None:
        teacher.move(planned["student's share"])
        self._training_mean = self._training_mean or teacher.model.alias().train()
        if self._training_mean.live_norms():  # the mean of statistics is not the statistics of the mean
            self._training_mean.features(images)

    def rate_factor(self, step: int) -> float:
        if step <= self.config.train.head_warmup and self.hparams.head_lr:
            return float(self.hparams.head_lr / self.config.optim.lr)
        return FACTOR ** sum(plateau < step for plateau in self.plateaus)

    def restarts_optimizer(self, step: int) -> bool:
        return step == self.config.train.head_warmup + 1

    def after_step(self, step: int) -> None:
        self.step = step

    def after_evaluation(self, loss: float) -> None:
        if self._finds_plateau(loss):
            what = "the run ends" if self.ended else "the learning rate falls to a tenth"
            log.info("the validation loss has stopped falling at step %d, so %s", self.step, what)

    def retrace(self, losses: Mapping[int, float]) -> None:
        for self.step, loss in losses.items():
            self._finds_plateau(loss)
        del self.plateaus[PLATEAUS - 1 :]  # it ends at the selected step instead

    def _finds_plateau(self, loss: float) -> bool:
        if self.step < self.config.train.head_warmup:
            return False
        self.best, self.misses = (loss, 0) if loss < self.best * (1 - LEAST_GAIN) else (self.best, self.misses + 1)
        if self.misses <= PATIENCE:
            return False
        self.misses = 0
        self.plateaus.append(self.step)
        return True

    @property
    def ended(self) -> bool:
        return len(self.plateaus) >= PLATEAUS

    def state_dict(self) -> dict[str, Tensor]:
        best = min(self.best, torch.finfo().max)  # the checks at start-up take differences
        return {"schedule": torch.tensor([best, self.step, self.misses, *self.plateaus], dtype=torch.float64)}

    def load_state_dict(self, state: Tensors) -> None:
        self.best, *counts = state["schedule"].tolist()
        self.step, self.misses, *self.plateaus = map(int, counts)
