"""Makes the tables. A study's protocol says which figures get one, and what its columns are."""

from collections.abc import Iterator
from dataclasses import replace

from fastdg.data.wilds import ACCURACY, ID_TEST, SET_TITLES, TEST, TRAIN, VAL, WILDS
from fastdg.report import notes
from fastdg.report.baselines import ERM, Baseline
from fastdg.report.caveats import in_words, of_chosen_runs, of_comparison
from fastdg.report.domainbed import notes as of_theirs
from fastdg.report.domainbed.rows import TheirRow
from fastdg.report.published import published
from fastdg.report.rules import LEAVE_ONE_OUT, ORACLE, SOURCE
from fastdg.report.runs import NO_TARGET
from fastdg.report.selection import choose, figures
from fastdg.report.study import Row, RunGroup, Study
from fastdg.report.tables import AVERAGE, IN_DOMAIN, MARKS, SeedScores, Table, TableRow, with_average
from fastdg.run.formats import POOLED_FIGURES
from fastdg.run.upgrade.corrections import OUTDATED

# Each table's measure, with its field in result.json.
ACCURACIES = {"out of domain": "target_accuracy", IN_DOMAIN: "val_accuracy"}
POOLED = {f"out of domain, {words}": f"target_{name}" for name, words in POOLED_FIGURES.items()}


class Protocol:
    """Each domain is held out in turn, and has a column. The last column is their average."""

    def __init__(self, study: Study, rule: str, baseline: Baseline) -> None:
        self.study, self.rule, self.baseline = study, rule, baseline
        self.against = baseline.against
        # A run on all the domains is not part of the average.
        self.held_out = sorted({*study.targets, *study.their_targets} - {NO_TARGET})
        self.targets = self.held_out or [NO_TARGET]

    def columns(self, field: str) -> list[str]:
        """A figure that pools the targets' images cannot be given for each of them."""
        if field in POOLED.values():
            names = set(self.study.targets)
        else:
            names = {name for run in self.study.runs for name in run.columns} | self.study.their_targets
        return [*(sorted(names - {NO_TARGET}) or [NO_TARGET]), AVERAGE]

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

    def scores(self, row: Row, field: str, rule: str) -> list[SeedScores]:
        found = []
        for column in self.columns(field)[:-1]:
            if isinstance(row, TheirRow):
                by_seed = row.figures(column, rule, on_sources=field == ACCURACIES[IN_DOMAIN])
            else:
                by_seed = figures(row, column, rule, field)
            wanted = 0 if row.trained_on & {column, *column.split(" + ")} else len(row.seeds)
            found.append(SeedScores({seed: 100 * figure for seed, figure in by_seed.items()}, wanted))
        return with_average(found)

    def baseline_scores(self, row: Row, field: str) -> list[SeedScores] | None:
        """None if they are not the same figure, or if their average is over other targets."""
        other = self.baseline.of(row, self.study)
        if not other or (type(other) is not type(row) and (self.rule == ORACLE or field in POOLED.values())):
            return None
        has_same_targets = not (row.trained_on ^ other.trained_on) & {*self.columns("target_accuracy")}
        return self.scores(other, field, self.rule) if has_same_targets else None

    def explanations(self, rows: list[TableRow]) -> Iterator[str]:
        yield from notes.of_search(self.study)
        yield from notes.of_stops(self.study, self.rule)
        for group in self.study.groups:
            yield from notes.of_choices(group, self.targets, self.rule)
        yield from notes.of_sole_source(self.study)
        if self.study.theirs:
            yield from of_theirs.explanations(self.study.theirs)
        if self.study.theirs and self.study.groups:
            if any(row.is_augmented for row in self.study.theirs):
                yield "DomainBed validates on augmented images, unlike fastdg."
            yield "DomainBed's records do not show which files it had."
            if not self.against:
                yield "A row is compared with the ERM that the same program trained. --against names one for all."
        if any(row.oracle for row in rows):
            yield "The oracle chooses those settings by the target's accuracy. It is a bound, and not a result."
        if any(row.published for row in rows):
            yield "A published figure stands beside a row only if its data and every setting are the paper's."
        yield from notes.of_missing(self.study, self.targets, self.rule)
        if any(run.is_outdated for run in self.study.runs):
            yield f"A row that is marked '{OUTDATED}' was trained before its method was corrected to be DomainBed's."
        if any(run.result.get("synthetic_data") for run in self.study.runs):
            yield "The data is synthetic."

    def tables(self, oracle: bool) -> Iterator[Table]:
        """`oracle` adds its column."""
        study, rule = self.study, self.rule
        everywhere = of_comparison(study, rule)
        of_runs = [each for each in of_chosen_runs(study, rule) if each.target in self.targets]

        def table_row(row: Row, measure: str, field: str) -> TableRow:
            columns, is_theirs = self.columns(field), isinstance(row, TheirRow)
            own = [each for each in of_runs if each.row == row.name]
            named = columns[:-1] if columns[-1] == AVERAGE else []
            cells = ([each for each in own if name in (each.target, *each.target.split(" + "))] for name in named)
            caveats = [everywhere + in_words(cell) for cell in cells] or [everywhere + in_words(own)]
            caveats = _with_all(caveats, len(columns))
            best = self.scores(row, field, ORACLE)[-1] if oracle and field.startswith("target_") else None
            is_papers = measure in ACCURACIES and rule == SOURCE
            paper = published(study, row, measure == IN_DOMAIN) if is_papers and isinstance(row, RunGroup) else None
            scores, baseline = self.scores(row, field, rule), self.baseline_scores(row, field)
            return TableRow(row.name, scores, caveats, baseline, best, paper, is_theirs)

        warnings, unit = everywhere + in_words(of_runs), notes.of_seeds(study)
        for number, (measure, field) in enumerate(self.measures()):
            shown = study.groups if field in POOLED.values() else study.rows
            rows = [table_row(row, measure, field) for row in shown]
            said = [] if number else list(self.explanations(rows))
            others = [own for row, own in zip(shown, rows, strict=True) if not self.baseline.is_named(row)]
            unpaired = [row.name for row in others if row.scores[-1].complete and not row.gain()]
            if self.against and unpaired:
                said.append(notes.of_unpaired(unpaired, self.against))
            columns = self.columns(field)
            yield Table(study.name, measure + MARKS[rule], columns, rows, said, warnings, unit, rule, self.against)


class Wilds(Protocol):
    """There is one target. Each of WILDS's sets has a column, and the data set has its own headline figure."""

    def __init__(self, study: Study, rule: str, baseline: Baseline) -> None:
        super().__init__(study, rule, baseline)
        self.data = WILDS[next(run.result for run in study.runs if run.result)["wilds"]["name"]]
        self.sets = [name for name in self.data.images if name != TRAIN]
        self.sets = [name for name in self.sets if self.held_out or name not in (ID_TEST, TEST)]

    def columns(self, field: str) -> list[str]:
        return [SET_TITLES[name] for name in self.sets]

    def measures(self) -> Iterator[tuple[str, str]]:
        for metric in dict.fromkeys([self.data.metric, ACCURACY]):
            yield metric.title, f"{'target' if self.held_out else 'val'}_{metric.name}"

    def scores(self, row: Row, field: str, rule: str) -> list[SeedScores]:
        assert isinstance(row, RunGroup)  # DomainBed does not keep WILDS's sets
        chosen, metric = choose(row, self.targets[0], rule, field), field.partition("_")[2]
        sets = {seed: choice.run.result["wilds"]["sets"] for seed, choice in chosen.items()}
        by_set = ({seed: 100 * own[name][metric] for seed, own in sets.items() if name in own} for name in self.sets)
        return [SeedScores(by_seed, len(row.seeds)) for by_seed in by_set]

    def explanations(self, rows: list[TableRow]) -> Iterator[str]:
        yield from super().explanations(rows)
        yield f"The sets are WILDS's. Its {SET_TITLES[VAL]} set stands for source validation."
        if any(row.gain() for row in rows):
            yield f"The difference from {self.against or ERM} is on the {SET_TITLES[self.sets[-1]]} set."
        batches = (
            f"{group.name} {data.batch_per_domain * data.domains_in_step(len(run.result['sources']))}"
            for group in self.study.groups
            for run in group.runs
            if run.result and (data := run.config.data)
        )
        yield f"Images in a step: {', '.join(dict.fromkeys(batches))}."


def all_tables(studies: list[Study], oracle: bool, rule: str, baseline: Baseline) -> list[Table]:
    """Those across the data sets come first, and WILDS's last."""
    usual: list[Table] = []
    of_wilds: list[Table] = []
    for study in studies:
        own = [group for group in study.groups if all("wilds" in run.result for run in group.runs if run.result)]
        own = own if any(run.result for group in own for run in group.runs) else []
        if (rest := replace(study, groups=[group for group in study.groups if group not in own])).rows:
            usual += Protocol(rest, rule, baseline).tables(oracle)
        if own:
            of_wilds += Wilds(Study(study.name, own), rule, baseline).tables(oracle)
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
        others = [row.baseline[-1] for row in own if row and row.baseline]
        scores = with_average([row.scores[-1] if row else SeedScores({}, 1) for row in own])
        caveats = _with_all([row.caveats[-1] if row else [] for row in own], len(scores))
        baseline = with_average(others) if len(others) == len(parts) else None
        rows.append(TableRow(name, scores, caveats, baseline, is_theirs=any(row and row.is_theirs for row in own)))
    warnings = [f"{table.data}: {warning}" for table in parts for warning in table.warnings]
    first, columns = parts[0], [*(table.data for table in parts), AVERAGE]
    is_alike = all(table.unit == first.unit for table in parts)
    unit = first.unit if is_alike else "Percent: the mean ± its standard error, over each data set's own seeds."
    return Table("all data sets", first.measure, columns, rows, [], warnings, unit, first.rule, first.against)
