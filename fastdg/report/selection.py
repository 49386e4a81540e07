"""The three rules that choose a run and a step for each row, target and seed. docs/search.md describes them."""

from statistics import fmean
from typing import NamedTuple

from fastdg.report.rules import LEAVE_ONE_OUT, ORACLE, SOURCE
from fastdg.report.runs import NO_TARGET, Entry
from fastdg.report.study import RunGroup, Study

FINAL = -1  # as a step: the model that a run made after its last one

Curve = dict[int, dict[str, float]]  # by step and then by held-out domain


class Choice(NamedTuple):
    run: Entry
    step: int | None
    figure: float


def choose(group: RunGroup, target: str, rule: str, field: str = "target_accuracy") -> dict[int, Choice]:
    """By seed. `field` is the figure's name in result.json. Leave-one-domain-out has only the target's accuracy."""
    if target == NO_TARGET:
        rule, field = SOURCE, field.replace("target_", "val_")
    if rule == LEAVE_ONE_OUT:
        candidates = group.candidates(
            target,
            is_ready=lambda run: bool(_held_out_scores(run)),
            has_lost=lambda run: any(each.stop for each in (run, *run.folds.values())),
        )
        return {seed: _by_held_out_sources(runs) for seed, runs in candidates.items()}
    chosen = group.chosen(target, field if rule == ORACLE else "val_score")
    return {seed: Choice(run, run.result.get("selected_step"), run.result[field]) for seed, run in chosen.items()}


def figures(group: RunGroup, column: str, rule: str, field: str) -> dict[int, float]:
    """By seed. A run with one source may serve the column beside others, and one with this target alone comes first."""
    found = {}
    for target in sorted({run.target for run in group.runs if column in run.columns} - {column}):
        for seed, (run, _, figure) in choose(group, target, rule, field).items():
            found[seed] = run.result["target_by_domain"][column] if field == "target_accuracy" else figure
    return found | {seed: choice.figure for seed, choice in choose(group, column, rule, field).items()}


def needed_runs(study: Study, rule: str) -> list[Entry]:
    with_folds = {each.folder: each for run in study.runs for each in (run, *run.folds.values())}
    return list(with_folds.values()) if rule == LEAVE_ONE_OUT else study.runs


def _by_held_out_sources(runs: list[Entry]) -> Choice:
    """Of equals, the first run and its first step win. The target's accuracy is read only for the winner."""
    scores = ((score, run, step) for run in runs for step, score in _held_out_scores(run).items())
    _, run, step = max(scores, key=lambda each: each[0])
    return Choice(run, run.result["selected_step"] if step == FINAL else step, fmean(_curve(run)[step].values()))


def _held_out_scores(run: Entry) -> dict[int, float]:
    """By step, the mean over the folds of the accuracy on the source that each holds out. Empty if one is missing."""
    if not (run.folds and all(each.result for each in (run, *run.folds.values()))):
        return {}
    steps, curves = _curve(run).keys(), {source: _curve(fold) for source, fold in run.folds.items()}
    if any(curve.keys() != steps for curve in curves.values()):  # as when only the run has been given more steps
        return {}
    return {step: fmean(curve[step][source] for source, curve in curves.items()) for step in steps}


def _curve(run: Entry) -> Curve:
    if run.keys["train.retrain"] or run.config.addons_with("final"):
        return {FINAL: run.result["target_by_domain"]}  # no step's own model is this method's result
    return {line["step"]: line["target_by_domain"] for line in run.metrics if "target_by_domain" in line}
