"""`python -m bench.page`: writes the manual's table and chart of speed from bench/results/speed.json."""

import io
import json
import re
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure as Chart

from bench.table import Figure, short
from fastdg.common.atomic import write_atomically

ROOT = Path(__file__).parents[1]
RESULTS, PAGE, CHART = ROOT / "bench/results/speed.json", ROOT / "docs/performance.md", ROOT / "docs/speed.svg"
WRITTEN = re.compile(r"(<!-- python -m bench\.page writes from here -->\n).*(<!-- to here -->)", re.DOTALL)

ARMS = {
    "authors": "the DCAug authors' code",
    "plain": "`plain`",
    "careful": "`careful`",
    "fastdg": "fastdg",
    "fast": "fastdg, `dcaug.scoring=fast`",
    "one choice": "fastdg, `dcaug.per_sample=false`",
}
OURS, THEIRS = "#0072b2", "#999999"


def read_rows(results: dict[str, Any], *beginnings: str) -> list[dict[str, Figure]]:
    """The figures of the first row whose name begins in each of these ways."""
    rows = (next(row for row in results["rows"] if row["what"].startswith(beginning)) for beginning in beginnings)
    return [{figure["name"]: Figure(**figure) for figure in row["figures"]} for row in rows]


def table(results: dict[str, Any]) -> str:
    rates, memory = read_rows(results, "**`dcaug_label`", "… peak")

    def over(arm: str, other: str) -> str:
        ratios = [ours / theirs for ours, theirs in zip(rates[arm].samples, rates[other].samples, strict=True)]
        return "" if arm == other else str(Figure("", ratios, "×"))

    references = [name for name in ("authors", "careful") if name in rates]
    lines = [["", "images/s", *(f"over {ARMS[name]}" for name in references), "peak memory"]]
    lines.append(["---"] * len(lines[0]))
    for arm in (arm for arm in ARMS if arm in rates):
        ratios = (over(arm, other) for other in references)
        lines.append([ARMS[arm], short(rates[arm].median), *ratios, f"{memory[arm].median:.1f} GB"])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def chart(results: dict[str, Any]) -> bytes:
    (rates,) = read_rows(results, "**`dcaug_label`")
    arms = [arm for arm in reversed(ARMS) if arm in rates]
    figure = Chart((7, 2.9), layout="constrained")
    axes = figure.subplots()
    for place, arm in enumerate(arms):
        samples = list(rates[arm].samples)
        axes.barh(place, rates[arm].median, 0.6, color=OURS if ARMS[arm].startswith("fastdg") else THEIRS)
        axes.plot(samples, [place] * len(samples), "o", color="black", markersize=2.5)
        axes.annotate(short(rates[arm].median), (max(samples), place), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(arms)), [ARMS[arm].replace("`", "") for arm in arms])
    where = f"{results['cores']} CPU cores" if results["device"] == "CPU" else results["device"]
    axes.set_xlabel(f"images a second on {where}, in {results['precision']}")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "fastdg", "svg.fonttype": "none"}):
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def with_table(page: str, results: dict[str, Any]) -> str:
    return WRITTEN.sub(lambda match: f"{match[1]}\n{table(results)}\n{match[2]}", page)


if __name__ == "__main__":
    measured = json.loads(RESULTS.read_bytes())
    write_atomically(PAGE, with_table(PAGE.read_text("utf-8"), measured).encode())
    write_atomically(CHART, chart(measured))
