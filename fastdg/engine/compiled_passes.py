"""Holds the compiled training passes to the eager step's values, and chooses between their two ways."""

import logging
from functools import partial

import torch

from fastdg.common.errors import first_line, is_out_of_memory
from fastdg.engine.capture import why_not_capturable
from fastdg.engine.passes import COMPILED, FUSED, PASSES, PLAIN, has_two_ways
from fastdg.engine.plan import Plan
from fastdg.engine.trainer import Trainer
from fastdg.engine.trials import State, Trial, begin, first_of_any_rank, outcome, spare_objective, tolerance_for
from fastdg.runtime.checks import distance, spoil_free_memory
from fastdg.runtime.ways import Problem, fastest

log = logging.getLogger(__name__)

# Compiled code rounds at other places. Adam turns the rounding of a gradient near zero into a whole step, so the
# weights get more room than the moments do.
TOLERANCES = {"metrics": 0.01, "weights": 0.3, "": 0.05}
ROUNDINGS = 2  # how many times the effect of one rounding of the weights is allowed on top


def choose_passes(trainer: Trainer, trial: Trial) -> None:
    """The views and the scoring models have had their own checks. They stay the same here, and so do their choices."""
    runtime, ways = trainer.runtime, trainer.runtime.ways
    expected: State = {}
    try:
        expected = _eagerly(trainer, trial)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    if not all(runtime.ranks.from_each(bool(expected))):
        log.warning("the step does not fit into memory uncompiled, so its compiled values are not checked")
        return
    is_sound = partial(_is_sound, trainer, trial, expected)
    if not any(has_two_ways(learner.model, runtime) for learner in trainer.learners.values()):
        is_sound(PLAIN)
        return
    stored = ways.taken.get(PASSES)
    if stored == FUSED and is_sound(FUSED):
        return
    has_choice = is_sound(PLAIN) and not stored and is_sound(FUSED)
    ways.taken[PASSES] = _faster(trainer, trial) if has_choice else PLAIN


def _is_sound(trainer: Trainer, trial: Trial, expected: State, way: str) -> bool:
    """It gives the way up if it fails, or if its values differ."""
    ways, found, problem = trainer.runtime.ways, expected, None
    try:
        with ways.taking(PASSES, way):
            outcome(trainer, trial)  # it compiles and tunes
            spoil_free_memory(trainer.runtime.device)
            found = outcome(trainer, trial)
    except Exception as error:  # the same step has just run eagerly
        if is_out_of_memory(error):
            raise
        problem = Problem(first_line(error))
    problem = first_of_any_rank(trainer, problem or ways.given_up.get(COMPILED[way]))
    if problem := problem or _difference(trainer, trial, found, expected):
        ways.give_up(COMPILED[way], problem)
    return not problem


def _faster(trainer: Trainer, trial: Trial) -> str:
    def step(way: str, plan: Plan) -> None:
        with trainer.runtime.ways.taking(PASSES, way):
            trainer.launch(trial.batch.images, plan, None)

    is_replayed = trainer.runtime.cuda_graphs and not why_not_capturable(trainer)
    with spare_objective(trainer):
        plan = begin(trainer, trial)
        own = fastest({way: partial(step, way, plan) for way in (FUSED, PLAIN)}, is_replayed)
    return trainer.runtime.ranks.from_first(lambda: own)


def _eagerly(trainer: Trainer, trial: Trial) -> State:
    ways = trainer.runtime.ways
    with ways.taking(PASSES, PLAIN), ways.without(COMPILED[PLAIN]):
        return outcome(trainer, trial)


def _difference(trainer: Trainer, trial: Trial, found: State, expected: State) -> Problem | None:
    """Some networks magnify rounding a great deal, as with live batch norm. If need be, this measures by how much."""

    def beyond(room: dict[str, float]) -> Problem | None:
        for kind in expected:
            if not distance(found[kind], expected[kind]) <= tolerance_for(kind, TOLERANCES) + room.get(kind, 0):
                return Problem(f"they do not give the eager step's result ({kind})", wrong_values=True)
        return None

    if not first_of_any_rank(trainer, beyond({})):
        return None
    shaken = _eagerly(trainer, trial._replace(start=_shaken(trial.start, trainer.runtime.dtype)))
    room = {kind: ROUNDINGS * distance(shaken[kind], expected[kind]) for kind in expected}
    return first_of_any_rank(trainer, beyond(room))


def _shaken(state: State, dtype: torch.dtype) -> State:
    """Moves each of the models' weights by about one rounding."""
    generator, step = torch.Generator().manual_seed(0), torch.finfo(dtype).eps / 2
    return {
        name: value * (1 + step * torch.randn(value.shape, generator=generator))
        if name.split("/")[1] == "model" and value.is_floating_point()
        else value
        for name, value in state.items()
    }
