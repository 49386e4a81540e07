"""The sentences under a table: how its settings were searched and chosen, and what it lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fastdg.common.errors import listed
from fastdg.config.checks import value_of
from fastdg.config.spelling import spelled
from fastdg.report.rules import CHOSEN_BY, LEAVE_ONE_OUT
from fastdg.report.selection import choose, needed_runs
from fastdg.report.study import RunGroup, Study
from fastdg.run.stop import DIVERGED, HALVED
from fastdg.sweep.search import GIVEN, OURS

SHOWN_CHOICES = (
    "model.name",
    "model.tune",
    "train.steps",
    "train.stop_at",
    "probe.images",
    "probe.views",
)  # of those that `auto` makes


def of_seeds(study: Study) -> str:
    seeds = {row.name: len(row.seeds) for row in study.rows}
    common = Counter(seeds.values()).most_common(1)[0][0]
    others = [f"{name}: {count}" for name, count in seeds.items() if count != common]
    how = f"Percent: the mean ± its standard error over {common} seeds" if common > 1 else "Percent, from one seed"
    return f"{how} ({listed(others)})." if others else f"{how}."


def of_search(study: Study) -> Iterator[str]:
    by_count, by_source = defaultdict(list), defaultdict(list)
    for group in study.groups:
        if draws := group.draws:
            by_count[max(draw.trial for draw in draws) + 1].append(group.name)
            for draw in draws:
                for key, source in draw.sources.items():
                    by_source[source].append(f"{key}={draw.ranges[key]}" if source == GIVEN else key)
    for count, names in by_count.items():
        rows = "Each row is" if len(names) == len(study.rows) else f"{listed(names, '; ')}: this is"
        yield f"{rows} a random search, with {count} trials for each target and seed."
    for source, keys in by_source.items():
        whose = {GIVEN: "Ranges that the sweep gave", OURS: "Ranges of fastdg's own, and not DomainBed's"}
        yield f"{whose.get(source, f'Ranges from {source}')}: {', '.join(sorted(set(keys)))}."


def of_stops(study: Study, rule: str) -> Iterator[str]:
    for group in study.groups:
        runs = needed_runs(replace(study, groups=[group]), rule)
        stops = Counter(run.stop.why for run in runs if run.stop)
        if count := stops[HALVED]:
            yield (
                f"{group.name}: halving stopped {count} of {len(runs)} runs early, by source validation, and no rule "
                "can choose those. This is not DomainBed's full protocol, which trains every trial to its end."
            )
        if count := stops[DIVERGED]:
            yield f"{group.name}: {count} of {len(runs)} runs diverged. Such a run loses to any other setting."


def of_choices(group: RunGroup, targets: list[str], rule: str) -> Iterator[str]:
    choices = [choice for target in targets for choice in choose(group, target, rule).values()]
    first, is_followed = group.seeds[0], any(run.follows for run in group.runs if run.keys["seed"] != group.seeds[0])
    if is_followed:
        yield f"{group.name}: as in SWAD's protocol, the other seeds keep the settings that were best on seed {first}."
    scope = "each target" if is_followed else "each target and seed"
    for key in group.tuned_keys():
        picks = Counter(spelled(key, value_of(choice.run.keys, key)) for choice in choices)
        times = ", ".join(f"{value} ({picks[value]})" for value in group.values_of(key))
        yield f"{group.name}: {key} is chosen by {CHOSEN_BY[rule]}, for {scope}. Times chosen: {times}."
    if chosen := _chosen_by_auto(group):
        yield f"{group.name}: auto chose {chosen}."
    if untuned := sum(choice.step == 0 for choice in choices):
        start = "the probe" if choices[0].run.keys["probe.enabled"] else "the one that it began with"
        yield f"{group.name}: in {untuned} of {len(choices)} runs the model is {start}, with no tuning."
    if early := sum(0 < (choice.step or 0) <= choice.run.config.method_warmup for choice in choices):
        yield f"{group.name}: in {early} of {len(choices)} runs the chosen step is in the warm-up of the method."


def _chosen_by_auto(group: RunGroup) -> str:
    said = []
    for key in SHOWN_CHOICES:
        if values := sorted({run.chosen[key] for run in group.runs if run.chosen.get(key) is not None}):
            said.append(f"{key}={values[0]}" + (f" to {values[-1]}" if len(values) > 1 else ""))
    return ", ".join(said)


def of_sole_source(study: Study) -> Iterator[str]:
    sources = {tuple(run.keys["data.sources"] or ()) for run in study.runs}
    if len(sources) == 1 and len(only := sources.pop()) == 1:
        yield f"{'Every run of fastdg' if study.theirs else 'Every run'} was trained on {only[0]} alone."


def of_unpaired(names: list[str], against: str) -> str:
    return (
        f"{listed(names, '; ')}: there is no difference from {against}. It needs one finished row of that name with "
        "the same images and targets, and a seed in common. If several rows have the name, give one's whole name."
    )


def of_missing(study: Study, targets: list[str], rule: str) -> Iterator[str]:
    runs = needed_runs(study, rule)
    if missing := [str(run.folder) for run in runs if not (run.result or run.stop)]:
        yield f"{len(missing)} of {len(runs)} runs have not finished, such as {missing[0]}. No mean leaves one out."
    if rule == LEAVE_ONE_OUT:
        lacking = [
            group.name
            for group in study.groups
            if any(group.chosen(target).keys() - choose(group, target, rule).keys() for target in targets)
        ]
        if lacking:
            yield f"{listed(lacking, '; ')}: some folds are missing. Run the sweep with --select leave_one_out."
