"""What spoils a table's figures: the caveats of the runs behind them, and differences between those runs."""

from typing import NamedTuple

from fastdg.common.errors import counted, listed
from fastdg.report.defaults import unlike_defaults
from fastdg.report.domainbed import notes as of_theirs
from fastdg.report.rules import LEAVE_ONE_OUT, SOURCE
from fastdg.report.runs import NO_TARGET
from fastdg.report.selection import choose
from fastdg.report.study import Study, grouped, saw_other_images
from fastdg.run.images import saw_the_same


class RunCaveat(NamedTuple):
    row: str
    target: str
    seed: int
    kind: str
    text: str


def warnings_of(study: Study, rule: str = SOURCE) -> list[str]:
    return of_comparison(study, rule) + in_words(of_chosen_runs(study, rule))


def of_chosen_runs(study: Study, rule: str) -> list[RunCaveat]:
    return [
        RunCaveat(group.name, target, seed, caveat["kind"], caveat["text"])
        for group in study.groups
        for target in study.targets
        for seed, choice in choose(group, target, rule).items()
        for caveat in choice.run.result["caveats"]
    ]


def of_comparison(study: Study, rule: str) -> list[str]:
    """These hold for the whole table."""
    found, told = [*study.doubts, *of_theirs.warnings(study.theirs, rule)], []
    alike = [[other for other in study.groups if other.split_by == group.split_by] for group in study.groups]
    if any(saw_other_images(*groups) for groups in alike):
        found.append("runs with the same target did not see the same images, so they cannot be compared.")
    with_folds = ([each.result for each in (run, *run.folds.values())] for run in study.runs)
    if rule == LEAVE_ONE_OUT and not all(map(saw_the_same, with_folds)):
        found.append("some folds did not see the same images as the runs that they choose among.")
    trials = {max(map(group.trial_of, group.runs)) + 1 for group in study.groups}
    trials |= {len({run.trial for run in row.runs}) for row in study.theirs if row.runs}
    is_whole = all(group.has_whole_trials for group in study.groups) and not any(r.is_dealt_out for r in study.theirs)
    if len(trials) > 1 and is_whole:
        found.append(f"the number of trials is not the same in every row: {', '.join(map(str, sorted(trials)))}.")
    targets = [target for target in study.targets if target != NO_TARGET] or study.targets
    for key in ("train.steps", "train.minutes", "data.batch_per_domain"):
        samplings = {(run.keys["data.sampling"], run.keys["data.domains_per_step"]) for run in study.runs}
        if key == "data.batch_per_domain" and len(samplings) > 1:  # it then counts other things in different runs
            continue
        budgets = {
            frozenset(run.keys[key] for run in group.runs if run.target == target and not run.draws)
            for group in study.groups
            for target in targets
        }
        if len(budgets - {frozenset()}) > 1 and not any(key in group.split_by for group in study.groups):
            values = ", ".join(map(str, sorted(set().union(*budgets), key=lambda value: str(value).zfill(12))))
            found.append(f"{key} is not the same in every cell: {values}.")
            told += [] if study.theirs else [key]
    if unlike := unlike_defaults(study, told):
        found.append(unlike)
    for key in ("model.name", "model.tune", "data.copies"):
        if len(values_chosen := {str(run.chosen[key]) for run in study.runs if key in run.chosen}) > 1:
            found.append(f"auto did not choose the same {key} in every run: {', '.join(sorted(values_chosen))}.")
    if len({str(run.result["images"]) for run in study.runs if run.result and not run.keys["data.sources"]}) > 1:
        found.append("the number of images differs between these runs.")
    return found


def in_words(caveats: list[RunCaveat]) -> list[str]:
    """For each kind, its first run's own words, and which other runs have it."""
    sentences = []
    for first, *others in grouped(caveats, lambda each: each.kind).values():
        sentence = f"{first.row}, {_target(first)}, seed {first.seed}: {first.text}"
        if others:
            cells = listed(list(dict.fromkeys(f"{each.row}, {_target(each)}" for each in others)), "; ")
            sentence += f" The same holds for {counted(len(others), 'more run')}: {cells}."
        sentences.append(sentence)
    return sentences


def _target(caveat: RunCaveat) -> str:
    return "no target" if caveat.target == NO_TARGET else f"target {caveat.target}"
