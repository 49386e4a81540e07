"""The tables of runs that have WILDS's split: a column for each of its sets, and no average."""

from dataclasses import replace

from fastdg.data.wilds import ACCURACY, ID_TEST, SET_TITLES, TEST, TRAIN, VAL, WILDS, Metric, WildsData
from fastdg.report.runs import NO_TARGET
from fastdg.report.selection import ORACLE
from fastdg.report.study import RunGroup, Study
from fastdg.report.tables import MARKS, SeedScores, Table, TableRow, tables


def all_tables(studies: list[Study], oracle: bool, rule: str) -> list[Table]:
    """The ordinary tables of the other runs come first."""
    others, made = [], []
    for study in studies:
        own = [group for group in study.groups if all("wilds" in run.result for run in group.runs if run.result)]
        if not (names := [run.result["wilds"]["name"] for group in own for run in group.runs if run.result]):
            others.append(study)
            continue
        if rest := [group for group in study.groups if group not in own]:
            others.append(_with_groups(study, rest))
        study = _with_groups(study, own)
        data, (usual, *_) = WILDS[names[0]], tables([study], oracle, rule)
        headline, *more = (_table(study, data, each, usual, oracle) for each in dict.fromkeys([data.metric, ACCURACY]))
        made += [replace(headline, explanations=[*usual.explanations, *_explanations(study, headline)]), *more]
    return [*tables(others, oracle, rule), *made]


def _with_groups(study: Study, groups: list[RunGroup]) -> Study:
    return replace(study, groups=groups, targets=sorted({run.target for group in groups for run in group.runs}))


def _table(study: Study, data: WildsData, metric: Metric, usual: Table, oracle: bool) -> Table:
    """`usual` is the study's ordinary table, which has its warnings."""
    target = TEST if TEST in study.targets else NO_TARGET
    sets = [name for name in data.images if name != TRAIN and (target == TEST or name not in (ID_TEST, TEST))]
    by_target = f"target_{metric.name}"
    by_rule = by_target if usual.rule == ORACLE and sets[-1] == TEST else "val_score"

    def scores(group: RunGroup, by: str = by_rule) -> list[SeedScores]:
        measured = {seed: run.result["wilds"]["sets"] for seed, run in group.chosen(target, by).items()}
        by_set = (
            {seed: 100 * own[name][metric.name] for seed, own in measured.items() if name in own} for name in sets
        )
        return [SeedScores(by_seed, len(group.seeds)) for by_seed in by_set]

    rows = []
    for group, row in zip(study.groups, usual.rows, strict=True):
        erm, best = study.baseline(group), scores(group, by_target)[-1] if oracle and sets[-1] == TEST else None
        rows.append(
            TableRow(group.name, scores(group), row.caveats[-1:] * len(sets), scores(erm) if erm else None, best)
        )
    columns = [SET_TITLES[name] for name in sets]
    return replace(usual, measure=metric.title + MARKS[usual.rule], columns=columns, rows=rows, explanations=[])


def _explanations(study: Study, table: Table) -> list[str]:
    notes = [f"The sets are WILDS's. Its {SET_TITLES[VAL]} set stands for source validation."]
    if any(row.gain() for row in table.rows):
        notes.append(f"The difference from ERM is on the {table.columns[-1]} set.")
    batches = {
        f"{group.name} {data.batch_per_domain * data.domains_in_step(len(run.result['sources']))}": None
        for group in study.groups
        for run in group.runs
        if run.result and (data := run.config.data)
    }
    return [*notes, f"Images in a step: {', '.join(batches)}."]
