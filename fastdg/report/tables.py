"""The tables' numbers and notes, before any format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from fastdg.report import notes
from fastdg.report.caveats import in_words, of_chosen_runs, of_comparison
from fastdg.report.published import published
from fastdg.report.runs import NO_TARGET
from fastdg.report.selection import CHOSEN_BY, LEAVE_ONE_OUT, ORACLE, SOURCE, choose
from fastdg.report.study import RunGroup, Study
from fastdg.run.formats import POOLED_FIGURES

AVERAGE = "average"
OUT_OF_DOMAIN, IN_DOMAIN = "out of domain", "in domain"
POOLED_MEASURES = {f"{OUT_OF_DOMAIN}, {words}": name for name, words in POOLED_FIGURES.items()}
MARKS = {
    SOURCE: "",
    LEAVE_ONE_OUT: f", by {CHOSEN_BY[LEAVE_ONE_OUT]}",
    ORACLE: ", by the oracle (a bound, not a result)",
}
RULES = {
    LEAVE_ONE_OUT: "Settings and steps are chosen by the mean accuracy on each source when it is held out too.",
    ORACLE: "Settings are chosen by the target's own figure, and steps by source validation.",
}


@dataclass(frozen=True)
class SeedScores:
    """An accuracy in percent, for each seed."""

    by_seed: dict[int, float]
    wanted: int  # the number of seeds, or 0 where the cell does not apply

    @property
    def complete(self) -> bool:
        return len(self.by_seed) == self.wanted > 0

    @property
    def mean(self) -> float:
        return fmean(self.by_seed.values())

    @property
    def standard_error(self) -> float | None:
        """None also if every seed gave the same figure, which does not show that the next one would."""
        spread = stdev(self.by_seed.values()) if len(self.by_seed) > 1 else 0
        return spread / math.sqrt(self.wanted) if spread > 1e-9 else None

    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval, by Student's t."""
        from scipy.special import stdtrit

        if (error := self.standard_error) is None:
            return None
        half = float(stdtrit(self.wanted - 1, 0.975)) * error
        return self.mean - half, self.mean + half

    def minus(self, other: "SeedScores") -> "SeedScores | None":
        """Paired by seed: one seed gives two methods the same split, batches and initial weights."""
        paired = {seed: value - other.by_seed[seed] for seed, value in self.by_seed.items() if seed in other.by_seed}
        return SeedScores(paired, len(paired)) if self.complete and other.complete and paired else None


def average(scores: Sequence[SeedScores]) -> SeedScores:
    """Averages within each seed, so that the standard error is that of the average."""
    scores = [score for score in scores if score.wanted] or scores
    seeds = set.intersection(*(set(score.by_seed) for score in scores))
    means = {seed: fmean(score.by_seed[seed] for score in scores) for seed in sorted(seeds)}
    return SeedScores(means, max(score.wanted for score in scores))


def with_average(scores: list[SeedScores]) -> list[SeedScores]:
    return [*scores, average(scores)]


@dataclass(frozen=True)
class TableRow:
    """Its last column sums it up, and that is the one which the oracle and a paper's figure stand beside."""

    name: str
    scores: list[SeedScores]  # for each column
    caveats: list[list[str]]  # too
    baseline: list[SeedScores] | None = None  # ERM's
    oracle: SeedScores | None = None
    published: float | None = None

    def gain(self, column: int = -1) -> SeedScores | None:
        return self.scores[column].minus(self.baseline[column]) if self.baseline else None


@dataclass(frozen=True)
class Table:
    data: str
    measure: str
    columns: list[str]  # the last is the average, or else WILDS's last set
    rows: list[TableRow]
    explanations: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unit: str = ""  # what a cell holds
    rule: str = SOURCE

    @property
    def shown_columns(self) -> list[str]:
        return self.columns[:1] if self.columns[1:] == [AVERAGE] else self.columns

    @property
    def legend(self) -> list[str]:
        """How to read the table."""
        said = [self.unit, RULES.get(self.rule, "")]
        if gains := [gain for row in self.rows if (gain := row.gain())]:
            interval = ", with its 95% interval" if any(gain.wanted > 1 for gain in gains) else ""
            said.append(f"The difference from ERM is paired by seed{interval}.")
        scores = [score for row in self.rows for score in (*row.scores, row.gain()) if score and score.complete]
        if any(score.wanted > 1 and score.standard_error is None for score in scores):
            said.append("Where every seed gave the same figure, its error cannot be told and is left out.")
        if self.best:
            said.append("The best of each column is in bold.")
        return list(filter(None, said))

    @property
    def best(self) -> set[tuple[int, int]]:
        """By row and by shown column. Means that are printed alike are equally good, and one row alone has no best."""
        cells = set()
        for column in range(len(self.shown_columns)):
            scores = (row.scores[column] for row in self.rows)
            means = {row: round(score.mean, 1) for row, score in enumerate(scores) if score.complete}
            cells |= {(row, column) for row, mean in means.items() if len(means) > 1 and mean == max(means.values())}
        return cells

    @property
    def notes(self) -> list[str]:
        return [*self.legend, *self.details]

    @property
    def details(self) -> list[str]:
        """Every table has its own warnings, since it may be pasted alone."""
        return [*self.explanations, *(f"Warning: {warning}" for warning in self.warnings)]

    @property
    def title(self) -> str:
        return f"{self.data}: {self.measure}" + (", by source validation" if self.measure == IN_DOMAIN else "")


def tables(studies: list[Study], oracle: bool, rule: str = SOURCE) -> list[Table]:
    """`oracle` adds its column. At a step that leave-one-domain-out chooses, a run has recorded only accuracy."""
    measures = {SOURCE: [OUT_OF_DOMAIN, IN_DOMAIN], LEAVE_ONE_OUT: [OUT_OF_DOMAIN], ORACLE: [OUT_OF_DOMAIN]}[rule]
    measures += [] if rule == LEAVE_ONE_OUT else POOLED_MEASURES
    made = [table for study in studies for measure in measures if (table := _table(study, measure, oracle, rule))]
    summaries = [_summary([table for table in made if table.measure == each + MARKS[rule]]) for each in measures]
    return [*filter(None, summaries), *made]


def _table(study: Study, measure: str, oracle: bool, rule: str) -> Table | None:
    in_domain = measure == IN_DOMAIN
    figure = POOLED_MEASURES.get(measure, "accuracy")
    field = f"val_{figure}" if in_domain else f"target_{figure}"
    results = [run.result for run in study.runs if run.result and run.result["target"]]
    is_wanted = any(result["selected_by"] == figure for result in results)
    if measure in POOLED_MEASURES and not (is_wanted and all(field in result for result in results)):
        return None
    # A run on all the domains is not part of the leave-one-out average.
    held_out = [target for target in study.targets if target != NO_TARGET]
    if not (held_out or in_domain):
        return None
    targets = held_out or [NO_TARGET]

    def scores(group: RunGroup, by: str = rule) -> list[SeedScores]:
        # A domain that all its runs train on is never this group's target.
        trained_on = set.intersection(*(set(run.keys["data.sources"] or ()) for run in group.runs))
        found = []
        for target in targets:
            by_seed = {seed: 100 * choice.figure for seed, choice in choose(group, target, by, field).items()}
            found.append(SeedScores(by_seed, wanted=0 if target in trained_on else len(group.seeds)))
        return with_average(found)

    everywhere = of_comparison(study, rule)
    of_runs = [each for each in of_chosen_runs(study, rule) if each.target in targets]

    def caveats(group: RunGroup, target: str) -> list[str]:
        own = [each for each in of_runs if (each.row, each.target) == (group.name, target)]
        return everywhere + in_words(own)

    rows = []
    for group in study.groups:
        erm = study.baseline(group)
        best = scores(group, by=ORACLE)[-1] if oracle and not in_domain else None
        in_paper = None if measure in POOLED_MEASURES or rule != SOURCE else published(study, group, in_domain)
        by_column = _with_all([caveats(group, target) for target in targets])
        rows.append(TableRow(group.name, scores(group), by_column, scores(erm) if erm else None, best, in_paper))
    is_first = measure == (OUT_OF_DOMAIN if held_out else IN_DOMAIN)
    explanations = _explanations(study, rows, targets, rule) if is_first else []
    warnings, unit = everywhere + in_words(of_runs), notes.of_seeds(study)
    return Table(study.name, measure + MARKS[rule], [*targets, AVERAGE], rows, explanations, warnings, unit, rule)


def _with_all(caveats: list[list[str]]) -> list[list[str]]:
    """An average has the caveats of all its columns."""
    return [*caveats, list(dict.fromkeys(caveat for column in caveats for caveat in column))]


def _summary(parts: list[Table]) -> Table | None:
    """A column for each data set, as the papers have it."""
    if len(parts) < 2:
        return None
    by_name = [{row.name: row for row in table.rows} for table in parts]
    rows = []
    for name in dict.fromkeys(name for named in by_name for name in named):
        own = [named.get(name) for named in by_name]
        erm = [row.baseline[-1] for row in own if row and row.baseline]
        scores = with_average([row.scores[-1] if row else SeedScores({}, 1) for row in own])
        caveats = _with_all([row.caveats[-1] if row else [] for row in own])
        rows.append(TableRow(name, scores, caveats, with_average(erm) if len(erm) == len(parts) else None))
    warnings = [f"{table.data}: {warning}" for table in parts for warning in table.warnings]
    first, columns = parts[0], [*(table.data for table in parts), AVERAGE]
    is_alike = all(table.unit == first.unit for table in parts)
    unit = first.unit if is_alike else "Percent: the mean ± its standard error, over each data set's own seeds."
    return Table("all data sets", first.measure, columns, rows, [], warnings, unit, first.rule)


def _explanations(study: Study, rows: list[TableRow], targets: list[str], rule: str) -> list[str]:
    said = list(notes.of_search(study))
    for group in study.groups:
        said += notes.of_choices(group, targets, rule)
    if any(row.oracle for row in rows):
        said.append("The oracle chooses those settings by the target's accuracy. It is a bound, and not a result.")
    if any(row.published for row in rows):
        said.append("A published figure stands beside a row only if its data and every setting are the paper's.")
    said += notes.of_missing(study, targets, rule)
    if any(run.result and run.result["synthetic_data"] for run in study.runs):
        said.append("The data is synthetic.")
    return said
