"""What a run would cost on this machine, without training it. It needs no weights, and writes nothing that stays."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from fastdg.common.quiet import silenced
from fastdg.config import Config
from fastdg.config.sizing import with_keys
from fastdg.data.split import all_rows
from fastdg.engine.trainer import Trainer
from fastdg.recipe.auto.budget import Costs
from fastdg.recipe.auto.timing import THROWAWAY, measure_costs
from fastdg.recipe.inputs import Inputs, find_inputs
from fastdg.run.checkpoints import Checkpoint, Checkpoints
from fastdg.run.run_folder import of_the_scorers
from fastdg.runtime.device import choose_runtime
from fastdg.runtime.ranks import ALONE


class Data(NamedTuple):
    sources: int
    validation: int  # images
    target: int
    probed: int
    steps: int
    eval_every: int
    seconds: float  # to find all that


class Files(NamedTuple):
    """In bytes."""

    model: int
    checkpoint: int
    scorers: int  # what a run keeps of its last checkpoint
    seconds_per_byte: float  # of saving


def data_of(config: Config) -> Data:
    began = time.perf_counter()
    inputs = _inputs(config)
    config, split, seconds = inputs.config, inputs.split, time.perf_counter() - began
    measured = split.target | {name: rows for name, rows in split.wilds.items() if name not in split.validation}
    validation, target, training = (len(all_rows(each)) for each in (split.validation, measured, split.train))
    probed = config.probe.enabled * min(training, config.probe.images or training) * (1 + config.probe.views)
    return Data(len(split.train), validation, target, probed, config.train.steps, config.train.eval_every, seconds)


def costs_of(config: Config) -> Costs:
    inputs = _inputs(config)
    return measure_costs(inputs.config, inputs.index, inputs.split, ALONE)


def files_of(config: Config) -> Files:
    inputs = _inputs(config)
    eager = with_keys(inputs.config, THROWAWAY | {"train.device": "cpu", "train.compile": False})
    with silenced(), TemporaryDirectory() as folder:
        trainer = Trainer(eager, inputs.split, choose_runtime(eager.train), inputs.seen())
        model, state = trainer.selection.with_calibration(None), trainer.state_dict()
        began = time.perf_counter()
        Checkpoints(Path(folder)).save(Checkpoint({"step": 0}, state))
        seconds = time.perf_counter() - began
    size = sum(value.nbytes for value in state.values())
    scorers = sum(value.nbytes for value in of_the_scorers(config, state).values())
    selected = sum(value.nbytes for value in trainer.final_model.moving_state().values())
    return Files(len(model), size + selected, scorers, seconds / size)


def _inputs(config: Config) -> Inputs:
    """As for a new run with no time budget, which would have to be timed first."""
    with silenced(), TemporaryDirectory() as folder:
        fresh = with_keys(config, {"train.minutes": None})
        fresh.out = folder
        return find_inputs(fresh, ALONE)
