"""The tables of runs that have WILDS's split: a column for each of its sets, and no average."""

from dataclasses import dataclass, field, replace

from fastdg.data.wilds import ACCURACY, ID_TEST, SET_TITLES, TEST, TRAIN, VAL, WILDS, Metric, WildsData
from fastdg.report.runs import NO_TARGET
from fastdg.report.selection import ORACLE
from fastdg.report.study import RunGroup, Study
from fastdg.report.tables import MARKS, SeedScores, Table, TableRow, tables


@dataclass(frozen=True)
class SetsRow(TableRow):
    """The last set stands where another row has its average, so the difference from ERM is on that set."""

    last: SeedScores = field(kw_only=True)
    last_of_erm: SeedScores | None = field(kw_only=True)

    @property
    def average(self) -> SeedScores:
        return self.last

    @property
    def shown_scores(self) -> list[SeedScores]:
        return [*self.scores, self.last]

    @property
    def gain(self) -> SeedScores | None:
        return self.last.minus(self.last_of_erm) if self.last_of_erm else None


@dataclass(frozen=True)
class SetsTable(Table):
    @property
    def shown_columns(self) -> list[str]:
        return [*self.columns, self.last_column]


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
    *sets, last = (name for name in data.images if name != TRAIN and (target == TEST or name not in (ID_TEST, TEST)))

    by_target = f"target_{metric.name}"
    by_rule = by_target if usual.rule == ORACLE and last == TEST else "val_score"

    def scores(group: RunGroup, name: str, by: str = by_rule) -> SeedScores:
        measured = {seed: run.result["wilds"]["sets"] for seed, run in group.chosen(target, by).items()}
        by_seed = {seed: 100 * own[name][metric.name] for seed, own in measured.items() if name in own}
        return SeedScores(by_seed, len(group.seeds))

    caveats = {row.name: row.all_caveats for row in usual.rows}
    rows: list[TableRow] = []
    for group in study.groups:
        erm = study.baseline(group)
        row = SetsRow(
            group.name,
            [scores(group, name) for name in sets],
            baseline=[scores(erm, name) for name in sets] if erm else None,
            oracle=scores(group, last, by=by_target) if oracle and last == TEST else None,
            caveats=[caveats[group.name]] * max(1, len(sets)),
            last=scores(group, last),
            last_of_erm=scores(erm, last) if erm else None,
        )
        rows.append(row)
    columns = [SET_TITLES[name] for name in sets]
    measure = metric.title + MARKS[usual.rule]
    return SetsTable(
        study.name, measure, columns, rows, [], usual.warnings, usual.unit, usual.rule, last_column=SET_TITLES[last]
    )


def _explanations(study: Study, table: Table) -> list[str]:
    notes = [f"The sets are WILDS's. Its {SET_TITLES[VAL]} set stands for source validation."]
    if any(row.gain for row in table.rows):
        notes.append(f"The difference from ERM is on the {table.last_column} set.")
    batches = {
        f"{group.name} {data.batch_per_domain * data.domains_in_step(len(run.result['sources']))}": None
        for group in study.groups
        for run in group.runs
        if run.result and (data := run.config.data)
    }
    return [*notes, f"Images in a step: {', '.join(batches)}."]
