"""Successive halving (Jamieson and Talwalkar, 2016): after each round, only the best third of the trials go on.

A round waits for all its trials, so the outcome follows from their curves alone, and not from which came first.
A pruner such as Optuna's judges each trial against those that happen to be ahead, and never resumes one.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fastdg.config.checks import MAPPING_KEYS
from fastdg.sweep.jobs import Job

FACTOR, ROUNDS = 3, 2
END = math.inf  # as a step to train to
# The names of the keys that delay a part of a method: ours, DomainBed's, and by convention a plug-in's.
DELAY = re.compile(r"anneal|warm_?up|burn_?in|average_from|linear_steps|\.iters$")

Merit = Callable[[Job, int], Any]  # at that step. Higher is better, and None if the run has not come so far


class Standing(NamedTuple):
    goals: dict[str, float]  # the step to which each trial should train now. Those that must wait have none
    cut: dict[str, int]  # the step at which each of these was stopped


def rungs_of(used: Mapping[str, Any]) -> tuple[int, ...]:
    """From a run's keys in effect. A round judges at an evaluation, and only once all of the method is at work."""
    steps, every = used["train.steps"], used["train.eval_every"]
    start = max((step for step in _delays(used) if step < steps), default=0)
    rungs = (every * math.ceil(steps / FACTOR**left / every) for left in range(ROUNDS, 0, -1))
    return tuple(step if start < step < steps else 0 for step in rungs)


def standing(trials: list[Job], merit: Merit, guess: Merit | None = None) -> Standing:
    """With `guess` for the rounds that are still open, it is the standing at the end.

    Equal merits share a place. Such trials have trained the same so far, and differ in an average that is yet to come.
    """
    cut: dict[str, int] = {}
    for number in range(ROUNDS):
        entered = [trial for trial in trials if trial.rungs and trial.rungs[number]]
        steps = {trial.name: trial.rungs[number] for trial in entered if trial.name not in cut}
        if len(steps) <= (places := max(1, round(len(entered) / FACTOR ** (number + 1)))):
            continue
        judged = [trial for trial in entered if trial.name in steps]
        merits = {trial.name: merit(trial, steps[trial.name]) for trial in judged}
        if behind := [name for name in merits if merits[name] is None]:
            if not guess:
                return Standing({name: steps[name] for name in behind}, cut)
            merits = {each.name: (guess(each, steps[each.name]), each.training or each.name) for each in judged}
        best = sorted(set(merits.values()), reverse=True)[:places]
        cut |= {name: steps[name] for name in merits if merits[name] not in best}
    return Standing({trial.name: END for trial in trials if trial.name not in cut}, cut)


def _delays(used: Mapping[str, Any]) -> list[float]:
    entries = {f"{key}.{name}": value for key in MAPPING_KEYS for name, value in (used.get(key) or {}).items()}
    texts = (str(value) for key, value in {**used, **entries}.items() if DELAY.search(key))
    delays = [float(text) for text in texts if re.fullmatch(r"\d+(\.\d*)?(e\+?\d+)?", text)]
    if used["teacher.final"] and "teacher.decay" in used:  # until then, the average is much like its first weights
        delays.append(round(1 / (1 - used["teacher.decay"])))
    return delays
