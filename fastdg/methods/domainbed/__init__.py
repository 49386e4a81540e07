"""Trains a class that was written for DomainBed, unchanged.

It holds its own networks and optimisers. After each of its steps, the run's classifier becomes a copy of what its
`predict` uses. So validation, DCAug, the averages and the saved model know nothing of it.
"""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.config.domainbed import check_no_baseline_keys, hparams_for
from fastdg.config.domainbed.code import load_code
from fastdg.config.schema import as_shape
from fastdg.methods.algorithm import Algorithm
from fastdg.methods.domainbed.prediction import CannotSave, check_alike, copy_into, give_head, watch_predict
from fastdg.methods.domainbed.state import CannotKeep, dump, restore
from fastdg.methods.domainbed.surroundings import MARK, Surroundings, refusal
from fastdg.methods.objective import Loss, Setup
from fastdg.methods.step import Step


class Hparams(dict[str, Any]):
    """Some forks read them as attributes."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"{name} is not in the registry, so give it as objective.options.{name}=VALUE")

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None


class DomainBed(Algorithm):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        check_no_baseline_keys(setup.config)
        model, self.code = setup.classifier, load_code(setup.config)
        self.around = Surroundings(self.code, setup)
        self.trial = model.normalize(model.trial_input(2)).contiguous().to(setup.device)
        with self._running(setup.config.seed, is_new=True):
            vars(self)["theirs"] = self._new()  # not as a submodule, which the run's own optimiser would train
            give_head(model, self.theirs, self.trial)
            self._check_batch_norm()

    theirs: Any

    def update(self, step: Step) -> Loss:
        batch, train = step.batch, self.setup.config.train
        if batch.shard.ranks.count > 1:
            raise UserError(f"{self.code.title} runs its own step, which several processes cannot share. Start one.")
        images = step.classifier.normalize(step.images).contiguous()
        x, y = ([part.clone() for part in whole.split(batch.per_domain)] for whole in (images, batch.labels))
        with self._running(int(batch.rng.integers(2**32))):
            takes_lists = [*inspect.signature(self.theirs.update).parameters][:2] == ["x", "y"]  # as in SWAD's fork
            said = self.theirs.update(x, y) if takes_lists else self.theirs.update([*zip(x, y, strict=True)])
            if (batch.step - 1) % train.eval_every == 0:  # as DomainBed does after each of its evaluations
                self.theirs.train()
            prediction = watch_predict(self.theirs, self.trial)
            copy_into(step.classifier, prediction)
            if batch.step in (1, train.steps) or batch.step % train.eval_every == 0:
                check_alike(step.classifier, self.trial, prediction)
            if batch.step == 1:  # what cannot be resumed is refused now, and not after a crash
                self._restore(self._new(), self.get_extra_state())
        return {name: images.new_tensor(value) for name, value in self._terms(said).items()}

    def get_extra_state(self) -> Tensor:
        with self._refusing():
            return dump(self.theirs, self.setup.device, MARK)

    def set_extra_state(self, state: Tensor) -> None:
        with self._refusing():
            self._restore(self.theirs, state)

    def _new(self) -> Any:
        setup = self.setup
        shape, hparams = (3, *as_shape(setup.config.data.image_size)), Hparams(hparams_for(self.code, setup.config))
        theirs = self.code.kind(shape, setup.classes, setup.domains, hparams)
        theirs.to(setup.device)
        return theirs

    def _restore(self, theirs: Any, state: Tensor) -> None:
        restore(theirs, state, self.setup.device, self.code.scopes, self.around.backbone)

    def _check_batch_norm(self) -> None:
        """DomainBed's earlier versions always freeze it."""
        backbones = [module for module in self.theirs.modules() if MARK in vars(module)]
        norms = [each for one in backbones for each in one.modules() if isinstance(each, torch.nn.BatchNorm2d)]
        frozen = self.setup.config.model.freeze_bn
        if norms and all(norm.training == frozen for norm in norms):
            wanted, cure = str(frozen).lower(), str(not frozen).lower()
            raise UserError(
                f"model.freeze_bn={wanted} cannot take effect, since the networks of {self.code.title} do not follow "
                f"it. Set model.freeze_bn={cure}."
            )

    def _terms(self, said: object) -> dict[str, float]:
        """Their numbers, behind the one that is most like the whole loss."""
        found = said.items() if isinstance(said, Mapping) else ()
        values = {name: each.item() if isinstance(each, Tensor) and each.numel() == 1 else each for name, each in found}
        terms = {str(name): float(value) for name, value in values.items() if isinstance(value, Real)}
        if not terms:
            raise UserError(f"`update` of {self.code.title} must return a dict of numbers, such as its loss.")
        main = max(terms, key=lambda name: (name == "loss", "total" in name, "loss" in name or name == "nll"))
        others = {name: each for name, each in terms.items() if name != "loss" and math.isfinite(each)}
        return {"": terms[main]} | {re.sub("^loss_|_loss$", "", name): each for name, each in others.items()}

    @contextmanager
    def _running(self, seed: int, is_new: bool = False) -> Iterator[None]:
        with self.around.entered(seed, is_new), self._refusing():
            yield

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except CannotSave as why:
            raise refusal(self.code, str(why)) from None
        except CannotKeep as why:
            raise refusal(self.code, f"{why}, which a checkpoint cannot hold") from None
