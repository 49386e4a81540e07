"""`python -m bench.auto.page`: writes the manual's tables and plot of `auto` from bench/results/auto.jsonl."""

import re
from collections import defaultdict
from pathlib import Path

from bench.auto.records import Record, read_records
from bench.auto.summary import Point, chart, points_of, table
from fastdg.common.atomic import write_atomically

ROOT = Path(__file__).parents[2]
RESULTS, PAGE, CHART = ROOT / "bench/results/auto.jsonl", ROOT / "docs/results.md", ROOT / "docs/auto.svg"
WRITTEN = re.compile(r"(<!-- python -m bench\.auto\.page writes from here -->\n).*?(<!-- to here -->)", re.DOTALL)


def by_conditions(records: list[Record]) -> list[list[Record]]:
    """The runs of each table, in the order of the file."""
    groups: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
    for record in records:
        groups[record.conditions].append(record)
    return list(groups.values())


def _targets(runs: list[Record]) -> list[str]:
    return sorted({run.target for run in runs})


def _points(runs: list[Record]) -> list[Point]:
    return points_of(runs, _targets(runs))


def _titled_table(runs: list[Record]) -> str:
    data, hardware, keys = runs[0].conditions
    given = f", with `{keys}`" if keys else ""
    return f"**`{data}` on {hardware}{given}**\n\n{table(_points(runs), _targets(runs))}"


def with_tables(page: str, records: list[Record]) -> str:
    tables = "\n".join(map(_titled_table, by_conditions(records)))
    return WRITTEN.sub(lambda match: f"{match[1]}\n{tables}\n{match[2]}", page)


def chart_of_longest_table(records: list[Record]) -> bytes:
    """Minutes on two kinds of machine do not compare, so only one table is plotted."""
    runs = max(by_conditions(records), key=lambda runs: len(_points(runs)))
    return chart(_points(runs), runs[0].hardware)


if __name__ == "__main__":
    measured = read_records(RESULTS)
    write_atomically(PAGE, with_tables(PAGE.read_text("utf-8"), measured).encode())
    write_atomically(CHART, chart_of_longest_table(measured))
