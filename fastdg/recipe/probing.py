"""Fits a run's head to the frozen features of its training images and of their views, before the first step."""

import logging
import math
from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from fastdg.common.errors import UserError, counted
from fastdg.data.index import Index, Ints
from fastdg.data.loading.sampling import chances
from fastdg.data.split import Split, all_rows
from fastdg.data.stratified import in_turns
from fastdg.methods.probe import fit_probe
from fastdg.models.text_head import head_from_names, text_encoder_of
from fastdg.recipe.auto.budget import FEWEST_PROBED
from fastdg.recipe.auto.pace import GOOD_PROBE
from fastdg.recipe.job import Job
from fastdg.recipe.probe_views import WHOLE_SHARE, ViewLoader

log = logging.getLogger(__name__)

L2_WITH_VIEWS = 0.3  # times probe.l2. Views hold the head back by themselves, and are harder to fit


class Probe:
    """Each image counts as much as it does in the steps."""

    def __init__(self, job: Job) -> None:
        config, trainer, judge = job.inputs.config, job.trainer, job.untrained
        self._job, self._head = job, trainer.learners["label"].for_inference(averaged=False).head
        self._start = deepcopy(self._head.linear()) if config.model.has_head else None
        self.rows, self.taken = probed_rows(job.inputs.index, job.inputs.split, config.probe.images), 0
        self._sources: list[Callable[[Ints, int], tuple[Ints, Tensor]]] = [judge.features]
        for number in range(config.probe.views):
            loader = ViewLoader(job.loaders.evaluation, job.inputs.index, trainer.views, number)
            self._sources.append(judge.features_of(loader, [loader.drawn_by, job.plugins]))
        # Filled in place, since joining parts would double the largest thing that a run on the probe holds.
        self._features = self._head.weight.new_empty(len(self._sources), len(self.rows), self._head.in_features)
        self._is_read = np.zeros(len(self.rows), bool)

    @torch.no_grad()
    def take(self, stop: int) -> None:
        """The images up to that one, or as many of them as there is time for."""
        trainer = self._job.trainer
        fewest, batch = FEWEST_PROBED * len(trainer.final_model.classes), trainer.inference_batch
        batch *= trainer.runtime.ranks.count
        stop = min(len(self.rows), batch * math.ceil(stop / batch))
        for part in self._job.inputs.pace.rounds(self.taken, stop, fewest, batch) if self.taken < stop else ():
            rows, self._is_read[part], self.taken = self.rows[part], True, part.stop
            for source, features in zip(self._sources, self._features, strict=True):
                read, pooled = source(rows, self._head.in_features)
                is_read = np.isin(rows, read)
                self._is_read[part] &= is_read
                features[part].zero_()[torch.from_numpy(is_read)] = self._head.prepare(pooled)

    def fit(self, is_plain: bool = False) -> tuple[Tensor, Tensor]:
        """A plain probe has neither the views nor the classes' names."""
        config, index, split = self._job.inputs.config, self._job.inputs.index, self._job.inputs.split
        rows, is_read, data = self.rows[: self.taken], self._is_read[: self.taken], config.data
        views, start = (
            (0, self._start if config.model.init else None) if is_plain else (config.probe.views, self._start)
        )
        drawn = np.zeros(len(rows))
        drawn[is_read] = chances(index, rows[is_read], data.balance == "classes", data.sampling == "domains")
        features = self._features[: 1 + views, : self.taken]
        shares = [WHOLE_SHARE, *[(1 - WHOLE_SHARE) / views] * views] if views else [1]
        weights = torch.from_numpy(np.outer(shares, drawn)).to(features)
        labels = torch.from_numpy(split.labels_of(rows)).to(features.device)
        l2 = config.probe.l2 * (L2_WITH_VIEWS if views else 1)
        return fit_probe(features, labels, weights, len(split.classes), l2, start)


def probe(job: Job) -> None:
    config, trainer, pace = job.inputs.config, job.trainer, job.inputs.pace
    if not (config.probe.enabled and trainer.is_new):
        return
    if pace.decides_at and "model.head" in pace.auto_keys:
        _try_the_names(job)
    fitted, views, score = Probe(job), config.probe.views, None
    with_views = f", and on {counted(views, 'view')} of each" if views else ""
    log.info("fitting a linear probe on up to %s images%s", f"{len(fitted.rows):,}", with_views)
    if pace.may_replan and (pace.decides_at or not config.train.steps):
        job.untrained.validate()  # its features are kept, so the probe can use all the time that is then left

    fitted.take(pace.decides_at or len(fitted.rows))
    if pace.decides_at:
        trainer.start_from(*fitted.fit())
        score = _score(job)
    steps, taken = pace.steps_after(score), fitted.taken
    if pace.decides_at and not steps:
        fitted.take(len(fitted.rows))
    if score is None or fitted.taken > taken:
        trainer.start_from(*fitted.fit())
    if pace.may_replan:
        job.replan(pace.keys_after_probe(fitted.taken, len(all_rows(job.inputs.split.train)), steps))
    if score is not None:
        _say_why(score, steps)

    is_plain = config.has_plain_probe
    trainer.plain_probe = deepcopy(trainer.final_model.head.state_dict()) if is_plain else _plain(job, fitted)


def _score(job: Job) -> float:
    validation = job.untrained.validate()
    return validation.accuracy if job.inputs.config.train.select_by == "loss" else validation.score


def _try_the_names(job: Job) -> None:
    """Names that are right on the sources carry over to objects that the sources do not show. Others mislead."""
    config, trainer = job.inputs.config, job.trainer
    if config.data.multilabel or not text_encoder_of(config.model):
        return

    def from_names() -> tuple[Tensor, Tensor] | None:
        try:
            return head_from_names(trainer.final_model)
        except UserError as error:
            log.warning("the classes' names are not tried, although they can help: %s", error)
            return None

    if not (head := trainer.runtime.ranks.from_first(from_names)):
        return
    trainer.start_from(*head)
    score = _score(job)
    fate = "the probe starts from them" if score >= GOOD_PROBE else "they are not used"
    log.info("the classes' names alone have %.1f%% on source validation, so %s", 100 * score, fate)
    if score >= GOOD_PROBE:
        job.replan({"model.head": "text"})


def _plain(job: Job, fitted: Probe) -> dict[str, Tensor]:
    """The head that the whole images give by themselves, with its figure on source validation."""
    trainer, head = job.trainer, job.trainer.final_model.head.state_dict()
    own = head["weight"].clone(), head["bias"].clone()
    trainer.start_from(*fitted.fit(is_plain=True))
    plain = deepcopy(head)
    if not job.earlier:
        validation = (job.judge if job.inputs.config.train.steps else job.untrained).validate()
        plain["validation"] = torch.tensor(validation.headline, dtype=torch.float64)
    trainer.start_from(*own)
    return plain


def _say_why(score: float, steps: int) -> None:
    has = f"the probe has {score:.1%} on source validation"
    if steps:
        log.info("%s, so the backbone is tuned", has)
    elif score >= GOOD_PROBE:
        log.info("%s, so the backbone stays as it is. To tune it all the same, set model.tune", has)
    else:
        log.warning("%s, and no time is left to tune the backbone. Raise train.minutes", has)


def probed_rows(index: Index, split: Split, most: int | None) -> Ints:
    """In an order of which any first part is a stratified sample."""
    return in_turns(index, all_rows(split.train))[:most]
