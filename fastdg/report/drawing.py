"""The style and the helpers of all the figures."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

# Okabe and Ito's palette, which readers with any colour vision can tell apart, and then more.
COLOURS = ["#4d4d4d", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c564b", "#7b3294", "#bcbd22"]
STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a dollar
    "svg.fonttype": "none",  # the browser sets the text, so any script shows
    "svg.hashsalt": "fastdg",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
WIDTH = 10.4  # inches

Style = dict[str, Any]  # as matplotlib takes it


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: Figure | None = None  # without one, the caption says why


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@styled()
def rendered(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    date = "Date" if kind == "svg" else "CreationDate"  # left out, so that the same runs give the same bytes
    figure.savefig(content, format=kind, dpi=150, metadata={"Creator": None, date: None})
    return content.getvalue()


def panels(count: int, height: float = 2.5, across: int = 4, **options: Any) -> tuple[Figure, list[Any]]:
    columns = min(count, across if count % across == 0 or count % 3 else 3)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH if columns > 1 else WIDTH * 0.6, rows * height + 0.4), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def line(number: int) -> Style:
    return {"color": colour(number), "linestyle": ["-", "--", ":"][number // len(COLOURS) % 3], "linewidth": 2}


def dot(number: int) -> Style:
    return {"color": colour(number), "linestyle": "", "marker": "os^"[number // len(COLOURS) % 3]}


def legend(figure: Figure, names: Sequence[str], style: Callable[[int], Style] = line) -> None:
    handles = [Line2D([], [], **style(number)) for number in range(len(names))]
    labels = [f" {short(name, 60)}" for name in names]  # matplotlib hides a label that begins with an underscore
    for across in range(min(len(names), 12), 0, -1):
        drawn = figure.legend(handles, labels, loc="outside lower center", ncols=across)
        if across == 1 or drawn.get_window_extent().width < 0.98 * figure.bbox.width:
            return
        drawn.remove()


def heat_map(axes: Any, values: Any, rows: Sequence[str], columns: Sequence[str], shades: str = "Blues") -> None:
    """Percentages, each written in its cell."""
    axes.imshow(values, cmap=shades, vmin=0, vmax=100, aspect="auto")
    slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if sum(map(len, columns)) > 70 else {}
    axes.set_xticks(range(len(columns)), list(map(short, columns)), **slanted)
    axes.set_yticks(range(len(rows)), [short(name, 40) for name in rows])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            dark = value > 60 if shades == "Blues" else abs(value - 50) > 32
            ink = "white" if dark else "black"
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", fontsize=8, color=ink)


def short(name: str, most: int = 28) -> str:
    name = " ".join(name.encode(errors="replace").decode().split())
    return name if len(name) <= most else f"{name[: most - 1]}…"
