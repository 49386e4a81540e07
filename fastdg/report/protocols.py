"""Makes the tables. A study's protocol says which figures get one, and what its columns are."""

from collections.abc import Iterator
from dataclasses import replace

from fastdg.data.wilds import ACCURACY, ID_TEST, SET_TITLES, TEST, TRAIN, VAL, WILDS
from fastdg.report import notes
from fastdg.report.caveats import in_words, of_chosen_runs, of_comparison
from fastdg.report.published import published
from fastdg.report.runs import NO_TARGET
from fastdg.report.selection import LEAVE_ONE_OUT, ORACLE, SOURCE, choose
from fastdg.report.study import RunGroup, Study
from fastdg.report.tables import AVERAGE, IN_DOMAIN, MARKS, SeedScores, Table, TableRow, with_average
from fastdg.run.formats import POOLED_FIGURES

# Each table's measure, with its field in result.json.
ACCURACIES = {"out of domain": "target_accuracy", IN_DOMAIN: "val_accuracy"}
POOLED = {f"out of domain, {words}": f"target_{name}" for name, words in POOLED_FIGURES.items()}


class Protocol:
    """Each domain is held out in turn, and has a column. The last column is their average."""

    def __init__(self, study: Study, rule: str) -> None:
        self.study, self.rule = study, rule
        # A run on all the domains is not part of the average.
        self.held_out = [target for target in study.targets if target != NO_TARGET]
        self.targets = self.held_out or [NO_TARGET]
        self.columns = [*self.targets, AVERAGE]

    def measures(self) -> Iterator[tuple[str, str]]:
        """The headline first. At a step that leave-one-domain-out chooses, a run has recorded only accuracy."""
        on_target, in_domain = ACCURACIES.items()
        if self.held_out:
            yield on_target
        if self.rule == SOURCE:
            yield in_domain
        results = [run.result for run in self.study.runs if run.result and run.result["target"]]
        selecting = {f"target_{result['selected_by']}" for result in results if self.rule != LEAVE_ONE_OUT}
        for measure, field in POOLED.items():
            if field in selecting and all(field in result for result in results):
                yield measure, field

    def scores(self, group: RunGroup, field: str, rule: str) -> list[SeedScores]:
        # A domain that all its runs train on is never this group's target.
        trained_on = set.intersection(*(set(run.keys["data.sources"] or ()) for run in group.runs))
        found = []
        for target in self.targets:
            by_seed = {seed: 100 * choice.figure for seed, choice in choose(group, target, rule, field).items()}
            found.append(SeedScores(by_seed, wanted=0 if target in trained_on else len(group.seeds)))
        return with_average(found)

    def explanations(self, rows: list[TableRow]) -> Iterator[str]:
        yield from notes.of_search(self.study)
        for group in self.study.groups:
            yield from notes.of_choices(group, self.targets, self.rule)
        if any(row.oracle for row in rows):
            yield "The oracle chooses those settings by the target's accuracy. It is a bound, and not a result."
        if any(row.published for row in rows):
            yield "A published figure stands beside a row only if its data and every setting are the paper's."
        yield from notes.of_missing(self.study, self.targets, self.rule)
        if any(run.result.get("synthetic_data") for run in self.study.runs):
            yield "The data is synthetic."

    def tables(self, oracle: bool) -> Iterator[Table]:
        """`oracle` adds its column."""
        study, rule = self.study, self.rule
        everywhere = of_comparison(study, rule)
        of_runs = [each for each in of_chosen_runs(study, rule) if each.target in self.targets]

        def row(group: RunGroup, measure: str, field: str) -> TableRow:
            cells = ([each for each in of_runs if (each.row, each.target) == (group.name, own)] for own in self.targets)
            caveats = _with_all([everywhere + in_words(cell) for cell in cells], len(self.columns))
            baseline = self.scores(erm, field, rule) if (erm := study.baseline(group)) else None
            best = self.scores(group, field, ORACLE)[-1] if oracle and field.startswith("target_") else None
            paper = published(study, group, measure == IN_DOMAIN) if measure in ACCURACIES and rule == SOURCE else None
            return TableRow(group.name, self.scores(group, field, rule), caveats, baseline, best, paper)

        warnings, unit = everywhere + in_words(of_runs), notes.of_seeds(study)
        for number, (measure, field) in enumerate(self.measures()):
            rows = [row(group, measure, field) for group in study.groups]
            explanations = [] if number else list(self.explanations(rows))
            yield Table(study.name, measure + MARKS[rule], self.columns, rows, explanations, warnings, unit, rule)


class Wilds(Protocol):
    """There is one target. Each of WILDS's sets has a column, and the data set has its own headline figure."""

    def __init__(self, study: Study, rule: str) -> None:
        super().__init__(study, rule)
        self.data = WILDS[next(run.result for run in study.runs if run.result)["wilds"]["name"]]
        self.sets = [name for name in self.data.images if name != TRAIN]
        self.sets = [name for name in self.sets if self.held_out or name not in (ID_TEST, TEST)]
        self.columns = [SET_TITLES[name] for name in self.sets]

    def measures(self) -> Iterator[tuple[str, str]]:
        for metric in dict.fromkeys([self.data.metric, ACCURACY]):
            yield metric.title, f"{'target' if self.held_out else 'val'}_{metric.name}"

    def scores(self, group: RunGroup, field: str, rule: str) -> list[SeedScores]:
        chosen, metric = choose(group, self.targets[0], rule, field), field.partition("_")[2]
        sets = {seed: choice.run.result["wilds"]["sets"] for seed, choice in chosen.items()}
        by_set = ({seed: 100 * own[name][metric] for seed, own in sets.items() if name in own} for name in self.sets)
        return [SeedScores(by_seed, len(group.seeds)) for by_seed in by_set]

    def explanations(self, rows: list[TableRow]) -> Iterator[str]:
        yield from super().explanations(rows)
        yield f"The sets are WILDS's. Its {SET_TITLES[VAL]} set stands for source validation."
        if any(row.gain() for row in rows):
            yield f"The difference from ERM is on the {self.columns[-1]} set."
        batches = (
            f"{group.name} {data.batch_per_domain * data.domains_in_step(len(run.result['sources']))}"
            for group in self.study.groups
            for run in group.runs
            if run.result and (data := run.config.data)
        )
        yield f"Images in a step: {', '.join(dict.fromkeys(batches))}."


def all_tables(studies: list[Study], oracle: bool, rule: str) -> list[Table]:
    """Those across the data sets come first, and WILDS's last."""
    usual: list[Table] = []
    of_wilds: list[Table] = []
    for study in studies:
        own = [group for group in study.groups if all("wilds" in run.result for run in group.runs if run.result)]
        own = own if any(run.result for group in own for run in group.runs) else []
        if rest := [group for group in study.groups if group not in own]:
            usual += Protocol(replace(study, groups=rest), rule).tables(oracle)
        if own:
            of_wilds += Wilds(replace(study, groups=own), rule).tables(oracle)
    alike = ([table for table in usual if table.measure == each + MARKS[rule]] for each in ACCURACIES | POOLED)
    return [*(_summary(parts) for parts in alike if len(parts) > 1), *usual, *of_wilds]


def _with_all(caveats: list[list[str]], columns: int) -> list[list[str]]:
    """A further column, such as an average, has the caveats of all the others."""
    of_all = list(dict.fromkeys(caveat for column in caveats for caveat in column))
    return caveats + [of_all] * (columns - len(caveats))


def _summary(parts: list[Table]) -> Table:
    """A column for each data set, as the papers have it."""
    by_name = [{row.name: row for row in table.rows} for table in parts]
    rows = []
    for name in dict.fromkeys(name for named in by_name for name in named):
        own = [named.get(name) for named in by_name]
        erm = [row.baseline[-1] for row in own if row and row.baseline]
        scores = with_average([row.scores[-1] if row else SeedScores({}, 1) for row in own])
        caveats = _with_all([row.caveats[-1] if row else [] for row in own], len(scores))
        rows.append(TableRow(name, scores, caveats, with_average(erm) if len(erm) == len(parts) else None))
    warnings = [f"{table.data}: {warning}" for table in parts for warning in table.warnings]
    first, columns = parts[0], [*(table.data for table in parts), AVERAGE]
    is_alike = all(table.unit == first.unit for table in parts)
    unit = first.unit if is_alike else "Percent: the mean ± its standard error, over each data set's own seeds."
    return Table("all data sets", first.measure, columns, rows, [], warnings, unit, first.rule)
