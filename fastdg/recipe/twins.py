"""A twin is another run that would train the very same, and differs in the weights that it saves or in its target.

It gets its own lines, model and checkpoints from this run's training. So it is an ordinary run at every moment, and
finishes by resuming after the last step.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fastdg.common.errors import UserError
from fastdg.common.quiet import silenced
from fastdg.config import Config
from fastdg.config.checks import as_given
from fastdg.config.plugin_files import files_of
from fastdg.data.index import Ints
from fastdg.data.loading.bad_files import BadFiles
from fastdg.data.split import all_rows
from fastdg.engine.output import Output
from fastdg.engine.record import Record, encode_lines
from fastdg.engine.trainer import Trainer
from fastdg.recipe.inputs import Inputs, find_inputs
from fastdg.recipe.judge import Judge
from fastdg.recipe.loaders import SkippedFiles
from fastdg.run.checkpoints import Checkpoint
from fastdg.run.differences import training_of
from fastdg.runtime.ranks import ALONE

log = logging.getLogger(__name__)

WEIGHTS = "label/model/"


@dataclass(frozen=True)
class Twin:
    inputs: Inputs
    record: Record


def outputs_of(twins: list[Twin], leader: Inputs, own: Output, judge: Judge, bad: BadFiles) -> Iterator[Output]:
    """All but `twins` are the leading run's."""
    judges = {leader.config.teacher.final: judge}
    for twin in twins:
        config = twin.inputs.config
        if (weights := config.teacher.final) not in judges:
            judges[weights] = judge.of(twin.record.selection.model)
        yield replace(
            own,
            config=config,
            data=own.data | twin.inputs.for_checkpoints,
            record=twin.record,
            folder=twin.inputs.folder,
            progress=None,
            validate=own.validate and judges[weights].validate,
            on_line=[_noting_skipped(twin.inputs, leader, bad)],
            for_the_record=judges[weights].record_target,
        )


def _noting_skipped(inputs: Inputs, leader: Inputs, bad: BadFiles) -> Callable[[object], None]:
    """With another target, the same file has another row."""
    skipped = SkippedFiles(BadFiles(inputs.index, inputs.config.data), ALONE, inputs.folder)
    theirs, ours = _source_rows(leader), _source_rows(inputs)

    def note(line: object) -> None:
        places = np.flatnonzero(np.isin(theirs, list(bad.reasons)))
        skipped.bad.merge({int(ours[at]): bad.reasons[theirs[at]] for at in places})
        skipped.write()

    return note


def twins_among(configs: Iterable[Config], leader: Inputs) -> Iterator[Inputs]:
    """Only the split can tell: a target's copies may be left out of the sources."""
    for config in configs:
        try:
            with silenced():  # its own job says all this, in its own log
                inputs = find_inputs(config, ALONE)
        except UserError:
            continue
        if inputs.finished or inputs.pace.may_replan:
            continue
        if _training(inputs) == _training(leader):
            yield inputs
        else:
            log.info("%s trains by itself, since it has other images or settings", inputs.folder.path)


def joined(twins: list[Twin], trainer: Trainer, stack: ExitStack) -> Iterator[Twin]:
    """Those that stand just where the trainer does, each with its folder locked and put as at that checkpoint."""
    for twin in twins if trainer.steps_left else ():
        config, folder, record = twin.inputs.config, twin.inputs.folder, twin.record
        with ExitStack() as own:
            try:
                own.enter_context(folder.locked())
                checkpoint = folder.resume_point(config, twin.inputs.images)
            except UserError:
                continue
            if not _stands_at(checkpoint, trainer):
                log.info("%s trains by itself, since it has reached another point", folder.path)
                continue
            if checkpoint:
                record.resume(checkpoint)
            folder.begin(config, files_of(config), encode_lines(record.lines), record.selection.file or None)
            stack.push(own.pop_all())
        log.info("this training also serves %s", folder.path)
        yield twin


def _stands_at(checkpoint: Checkpoint | None, trainer: Trainer) -> bool:
    """On a GPU, two trainings with the same settings do not reach the same weights."""
    if not checkpoint:
        return trainer.is_untouched
    if (checkpoint.values["step"], checkpoint.values["evaluated"]) != (trainer.step, trainer.evaluated):
        return False
    weights = ((name, value) for name, value in trainer.state_dict().items() if name.startswith(WEIGHTS))
    return all(torch.equal(value.cpu(), checkpoint.tensors[name]) for name, value in weights)


def _training(inputs: Inputs) -> list[Any]:
    split, rows = inputs.split, _source_rows(inputs)
    sizes = [(name, len(own)) for part in (split.train, split.validation) for name, own in part.items()]
    images = inputs.index.headers["content"][rows].tobytes(), split.labels_of(rows).tobytes()
    return [training_of(as_given(inputs.config)), split.classes, sizes, images]


def _source_rows(inputs: Inputs) -> Ints:
    return np.concatenate([all_rows(inputs.split.train), all_rows(inputs.split.validation)])
