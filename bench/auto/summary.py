"""The table of the runs with the same keys on one kind of machine: a row for each set, and a column for each arm."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from bench.auto.records import Record

PROBE = "plain probe"

Row = dict[str, float]


def _title(run: Record, budgets: int) -> str:
    return f"`{run.arm}`" + (f", {run.budget:g} minutes" if budgets > 1 and run.budget else "")


def _row(runs: list[Record], budgets: int) -> Row:
    """A seed that lacks a target is left out, because its mean would be of other domains."""
    targets, by_seed = {run.target for run in runs}, defaultdict(list)
    for run in runs:
        by_seed[_title(run, budgets), run.seed].append(run)
    whole: dict[str, list[Record]] = defaultdict(list)
    for (title, _), own in by_seed.items():
        if len(own) == len(targets):
            whole[title] += own
    first = next(iter(whole.values()), [])
    probes = [run.probe_accuracy for run in first if run.probe_accuracy is not None]
    row = {PROBE: fmean(probes)} if probes else {}
    return row | {title: fmean(run.accuracy for run in own) for title, own in whole.items()}


def table(records: list[Record], means: Mapping[str, Sequence[str]] | None = None) -> str:
    """The plain probe is the one that the first arm's own runs fitted. `means` names the sets of each row of means."""
    budgets = len({run.budget for run in records if run.budget})
    sets = {name: [run for run in records if run.data == name] for name in dict.fromkeys(run.data for run in records)}
    rows = {name: _row(runs, budgets) for name, runs in sets.items()}
    columns = list(dict.fromkeys(title for row in rows.values() for title in row))
    lines = [["set", "left out in turn", *columns], ["---"] * (2 + len(columns))]

    def cells(row: Row) -> list[str]:
        return [f"{row[title]:.1f}" if title in row else "" for title in columns]

    for name, runs in sets.items():
        lines.append([f"`{name}`", ", ".join(sorted({run.target for run in runs})), *cells(rows[name])])
    for title, names in (means or ({"mean": list(sets)} if len(sets) > 1 else {})).items():
        shared = [column for column in columns if all(column in rows[name] for name in names)]
        lines.append([f"**{title}**", "", *cells({each: fmean(rows[name][each] for name in names) for each in shared})])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
