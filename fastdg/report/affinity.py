"""DCAug's figure 5: each method's affinity against its diversity, in domain and out of domain."""

from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from fastdg.common.errors import UserError
from fastdg.models.classifier import Classifier
from fastdg.report.drawing import dot, legend, panels, short
from fastdg.report.probe import Probe
from fastdg.report.runs import Entry

PANELS = {"validation": ("in domain", "val_accuracy"), "target": ("out of domain", "target_accuracy")}
SHAPES = "osD^vP*X<>phd"


class Point(NamedTuple):
    affinity: float  # in points of accuracy
    diversity: float
    accuracy: float  # percent


def affinity_against_diversity(runs: dict[str, Entry], erm: str | None, images: int) -> tuple[str, Figure]:
    if erm is None:
        raise UserError("affinity is measured with ERM's model. Add method=erm to the sweep.")
    by_part = measure(runs, runs[erm], images)
    figure, axes = panels(len(by_part), height=3.6, across=2, sharey=True)
    for panel, (part, points) in zip(axes, by_part.items(), strict=True):
        _draw(figure, panel, points)
        panel.set(title=PANELS[part][0], xlabel="affinity (points)")
    axes[0].set_ylabel("diversity (final training loss)")
    accuracies = [" and ".join(f"{each.accuracy:.1f}%" for each in own) for own in zip(*by_part.values(), strict=True)]
    names = [f"{short(name, 40)}: {text}" for name, text in zip(runs, accuracies, strict=True)]
    legend(figure, names, lambda number: dot(0) | {"marker": SHAPES[number % len(SHAPES)]})

    where = "source validation on the left, and the target on the right" if "target" in by_part else "source validation"
    caption = (
        f"Affinity is ERM's accuracy on a method's views of up to {images} images, less that on clean ones. "
        "Diversity is the method's loss over the last tenth of training. The colour, and the figures beside a name, "
        f"are its accuracy. The images are those of {where}."
    )
    if "target" in by_part and any(run.config.dcaug.needs_domains for run in runs.values()):
        caption += " For a domain reward, a target's image counts as the source that the domain classifier names."
    return caption, figure


def measure(runs: dict[str, Entry], erm: Entry, images: int) -> dict[str, list[Point]]:
    """Each run's point, for "validation" and for any "target"."""
    judge = Probe(erm).model
    by_part: dict[str, list[Point]] = {part: [] for part in PANELS if part != "target" or erm.result["target"]}
    for run in runs.values():
        probe = Probe(run)
        if (probe.model.classes, probe.model.image_size) != (judge.classes, judge.image_size):
            raise UserError("these runs do not all have ERM's classes and image size.")
        if not (losses := [line["loss"] for line in run.metrics if "loss" in line]):
            raise UserError(f"{run.folder} has no metrics.")
        diversity = fmean(losses[-max(1, len(losses) // 10) :])
        for part, points in by_part.items():
            points.append(Point(_affinity(probe, judge, part, images), diversity, 100 * run.result[PANELS[part][1]]))
    return by_part


def _affinity(probe: Probe, judge: Classifier, part: str, images: int) -> float:
    gains = []
    for batch in probe.batches(part, images):
        weak, views = probe.views(batch)
        if probe.dcaug:
            views, _, _ = probe.choose(probe.as_sources(batch) if part == "target" else batch, weak, views)
        clean, augmented = ((judge(each).argmax(dim=1) == batch.labels).float() for each in (batch.images, views))
        gains += (augmented - clean).tolist()
    if not gains:
        raise UserError(f"no {part} image has a class that the sources have.")
    return 100 * fmean(gains)


def _draw(figure: Figure, panel: Any, points: list[Point]) -> None:
    lowest, highest = min(each.accuracy for each in points), max(each.accuracy for each in points)
    style = {"cmap": "viridis", "vmin": lowest - 0.1, "vmax": highest + 0.1, "edgecolors": "#4d4d4d", "linewidths": 0.6}
    for number, (point, shape) in enumerate(zip(points, cycle(SHAPES))):
        # Methods that train alike and keep different models land on one point. The later is smaller, so both show.
        below = sum(earlier[:2] == point[:2] for earlier in points[:number])
        drawn = panel.scatter(*point[:2], c=[point.accuracy], marker=shape, s=150 * 0.3**below, zorder=2, **style)
    figure.colorbar(drawn, ax=panel, label="accuracy (%)")
    panel.margins(0.2)
    panel.grid(alpha=0.25)
