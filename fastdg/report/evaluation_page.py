"""What `fastdg evaluate` found, as a page. evaluation.html is its template."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastdg.data.depth import PixelRange
from fastdg.evaluation.calibration import IMAGES_OF
from fastdg.report import evaluation_tables as tables
from fastdg.report.drawing import WIDTH, Chart, colour, short, styled
from fastdg.report.html import template, thumbnail
from fastdg.report.machine_paths import shortener

SHOWN_ROWS = 25  # of a table, until its reader asks for the rest
MOST_NAMED, MOST_NUMBERED = 60, 25  # classes in the matrix


@styled()
def render(title: str, found: dict[str, Any], pixels: str, pixel_range: PixelRange) -> str:
    """`pixels` and `pixel_range` say how the model's images are read."""
    makers = tables.overall, tables.by_region, tables.by_domain, tables.by_class, tables.confusions, tables.rejection
    sections = [
        {
            "name": tables.headline(found, name) if "wilds" in found else name,
            "images": own["images"],
            "tables": [table for make in makers if len((table := make(own)).rows) > 1],
            "charts": list(_charts(own, found)),
            "mistakes": [(mistake, thumbnail(mistake["path"], pixels, pixel_range)) for mistake in own["mistakes"]],
        }
        for name, own in found["sets"].items()
    ]
    values = {"title": title, "found": found, "sections": sections, "shown_rows": SHOWN_ROWS}
    fitted_on = found["calibration"]["fitted_on"].removeprefix(IMAGES_OF) if found["calibration"] else None
    return template("evaluation.html", shortener([title, found["data"], fitted_on])).render(values)


def _charts(own: dict[str, Any], found: dict[str, Any]) -> Iterator[Chart]:
    if own["confusion"]:
        yield _confusion(np.array(own["confusion"]), found["classes"])
    yield _reliability(own, found["multilabel"])
    if "coverage" in own:
        yield _coverage(own)


def _confusion(counts: Any, classes: list[str]) -> Chart:
    size = min(WIDTH, 3.4 + 0.3 * len(classes))
    figure = Figure((size + 0.8, size), layout="constrained")
    axes = figure.subplots()
    shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    drawn = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    figure.colorbar(drawn, shrink=0.7, label="percent of the true class")
    axes.set(xlabel="predicted", ylabel="true class")
    axes.spines[:].set(visible=True, color="#cccccc")
    caption = "Each row shows what one class's images were taken for."
    if len(classes) <= MOST_NAMED:
        names = [short(name, 22) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=50, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    else:
        caption += " The classes are numbered in the model's order. The table above names the commonest confusions."
    if len(classes) <= MOST_NUMBERED:
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 60 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=8, color=ink)
    return Chart("Confusion matrix", caption, figure)


def _reliability(own: dict[str, Any], multilabel: bool) -> Chart:
    figure = Figure((5.6, 5), layout="constrained")
    top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=[3, 1])
    top.plot([0, 100], [0, 100], color="#cccccc", linestyle="--")
    for number, (name, bins) in enumerate(own["reliability"].items()):
        confidence, accuracy = (100 * np.array([each[field] for each in bins]) for field in ("confidence", "accuracy"))
        label = f"{'as trained' if name == 'ece' else 'with the temperature'}: error {own[name]:.1%}"
        top.plot(confidence, accuracy, "o-", color=colour(number), markersize=4, label=label, clip_on=False)
        bottom.bar(confidence, [each["answers"] for each in bins], 1.6, color=colour(number), alpha=0.8)
    top.set(ylabel="present (%)" if multilabel else "right (%)", xlim=(0, 101), ylim=(0, 100))
    top.legend(loc="lower left", bbox_to_anchor=(0, 1))
    bottom.set(xlabel="confidence (%)", ylabel="answers")
    caption = "A point below the diagonal is overconfident. The bars show how many answers stand behind each point."
    return Chart("Reliability diagram", caption, figure)


def _coverage(own: dict[str, Any]) -> Chart:
    figure = Figure((5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    kept, right = ([100 * each[field] for each in own["coverage"]] for field in ("coverage", "precision"))
    axes.plot(kept, right, ".-", color=colour(1), markersize=3)
    axes.set(xlabel="images kept (%)", ylabel="right among those (%)", xlim=(0, 101))
    axes.grid(alpha=0.25)
    return Chart("Accuracy against coverage", "The accuracy if only the most confident answers are kept.", figure)
