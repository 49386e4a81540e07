"""The tables' numbers and notes, before any format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from fastdg.report.rules import CHOSEN_BY, LEAVE_ONE_OUT, ORACLE, OUR_ORACLE, SOURCE, THEIR_ORACLE

AVERAGE, IN_DOMAIN = "average", "in domain"
MARKS = {
    SOURCE: "",
    LEAVE_ONE_OUT: f", by {CHOSEN_BY[LEAVE_ONE_OUT]}",
    ORACLE: ", by the oracle (a bound, not a result)",
}
RULES = {
    LEAVE_ONE_OUT: "Settings and steps are chosen by the mean accuracy on each source when it is held out too.",
    ORACLE: "Settings are chosen by the target's own figure.",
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

    @property
    def error_as_domainbed(self) -> float | None:
        return self.standard_error and self.standard_error * math.sqrt(1 - 1 / self.wanted)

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
    baseline: list[SeedScores] | None = None  # those of the row that it is compared with
    oracle: SeedScores | None = None
    published: float | None = None
    is_theirs: bool = False  # whether DomainBed has trained it

    @property
    def oracle_is(self) -> str:
        return THEIR_ORACLE if self.is_theirs else OUR_ORACLE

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
    against: str | None = None  # the baseline, if it is not ERM

    @property
    def has_oracle(self) -> bool:
        return self.rule == ORACLE or any(row.oracle for row in self.rows)

    @property
    def shown_columns(self) -> list[str]:
        return self.columns[:1] if self.columns[1:] == [AVERAGE] else self.columns

    @property
    def legend(self) -> list[str]:
        """How to read the table."""
        said = [self.unit, self._of_errors(), RULES.get(self.rule, ""), self._of_oracles()]
        if gains := [gain for row in self.rows if (gain := row.gain())]:
            interval = ", with its 95% interval" if any(gain.wanted > 1 for gain in gains) else ""
            said.append(f"The difference from {self.against or 'ERM'} is paired by seed{interval}.")
        scores = [score for row in self.rows for score in (*row.scores, row.gain()) if score and score.complete]
        if any(score.wanted > 1 and score.standard_error is None for score in scores):
            said.append("Where every seed gave the same figure, its error cannot be told and is left out.")
        if self.best:
            said.append("The best of each column is in bold.")
        return list(filter(None, said))

    def _of_errors(self) -> str:
        seeds = {score.wanted for row in self.rows for score in row.scores if score.complete and score.standard_error}
        if not seeds:
            return ""
        smaller = " to ".join(dict.fromkeys(f"{1 - math.sqrt(1 - 1 / n):.0%}" for n in (max(seeds), min(seeds))))
        return f"Every error is computed with n - 1. DomainBed's own tables use n, which makes it {smaller} smaller."

    def _of_oracles(self) -> str:
        if not self.has_oracle:
            return ""
        if all(row.is_theirs for row in self.rows):
            return THEIR_ORACLE
        marked = " A row that is marked (DomainBed) has the latter." if any(row.is_theirs for row in self.rows) else ""
        return f"{OUR_ORACLE} {THEIR_ORACLE} The two cannot be compared.{marked}"

    @property
    def best(self) -> set[tuple[int, int]]:
        """By row and by shown column. Means that are printed alike are equally good, and one row alone has no best."""
        cells: set[tuple[int, int]] = set()
        if self.rule == ORACLE and len({row.is_theirs for row in self.rows}) > 1:
            return cells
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
