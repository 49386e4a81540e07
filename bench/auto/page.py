"""`python -m bench.auto.page`: writes the tables of `auto` in the README and the manual, from bench/results."""

import re
from pathlib import Path

from bench.auto.records import read_records
from bench.auto.summary import table
from fastdg.common.atomic import write_atomically

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "README.md", ROOT / "docs/results.md"
WRITTEN = re.compile(r"(<!-- python -m bench\.auto\.page writes (\w+) here -->\n).*?(<!-- to here -->)", re.DOTALL)
MEANS = {"auto": {"mean of the first three": ["aerial", "wbc", "steel"]}}


def with_tables(page: str) -> str:
    def written(found: re.Match[str]) -> str:
        records = read_records(ROOT / f"bench/results/{found[2]}.jsonl")
        return f"{found[1]}\n{table(records, MEANS.get(found[2]))}\n{found[3]}"

    return WRITTEN.sub(written, page)


if __name__ == "__main__":
    for path in PAGES:
        write_atomically(path, with_tables(path.read_text("utf-8")).encode())
