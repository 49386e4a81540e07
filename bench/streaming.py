"""The peak memory of predict, evaluate, adapt and audit, for many images and for ten times as many."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from bench.command import cost_of
from bench.files import marked
from bench.setting import Setting
from bench.table import Figure, Row
from fastdg.data.synthetic import ROOT_NAME, data_root

TIMES = 10

# A small network, so that its own memory hides nothing.
TRAIN = ["train", "demo", "method=erm", "train.steps=200"]


def measure(setting: Setting) -> Iterator[Row]:
    run = setting.folder / "streamed run"
    _peak(*TRAIN, f"out={run}")
    peaks: dict[str, list[Figure]] = {}
    for images in (setting.sizes.streamed // TIMES, setting.sizes.streamed):
        root = setting.folder / f"{images} images"
        _write_digits(root, images)
        commands: dict[str, list[str | Path]] = {
            "predict": [root, "--novelty", "--out", f"{root}.csv"],
            "evaluate": [f"data.root={root}", "--json"],
            "adapt": [root, "--out", f"{root} adapted"],
            "audit": [root, "--out", f"{root} audited"],
        }
        for name, arguments in commands.items():
            peaks.setdefault(name, []).append(Figure(f"{images:,} images", [_peak(name, run, *arguments)], "MB"))
    for name, figures in peaks.items():
        yield Row(f"peak memory of `{name}`", figures)


def _write_digits(root: Path, images: int) -> None:
    """The demo's digits of one style, over and over, with the classes in turn."""
    originals = sorted(Path(data_root(ROOT_NAME)).glob("pen/*/*.jpg"), key=lambda file: file.name)
    for number, original in enumerate(islice(cycle(originals), images)):
        file = root / original.parent.name / f"picture_{number:06}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(marked(original.read_bytes(), file.name))


def _peak(*arguments: str | Path) -> float:
    """Megabytes."""
    return cost_of(*arguments).peak_bytes / 1e6
