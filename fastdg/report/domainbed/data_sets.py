"""DomainBed's data sets. Its records give a domain's number, and never its name."""

from fastdg.config.spelling import COMPOSED
from fastdg.data.benchmarks import BENCHMARKS
from fastdg.data.layouts.spawrious import SOURCES, TEST
from fastdg.data.spelling import fold

# It numbers a benchmark's folders in sorted order.
BENCHMARK_OF = {each.title: each for each in BENCHMARKS.values()}
DOMAINS = {title: sorted(each.images) for title, each in BENCHMARK_OF.items()} | {
    "ColoredMNIST": ["+90%", "+80%", "-90%"],
    "RotatedMNIST": ["0", "15", "30", "45", "60", "75"],
    "SVIRO": ["aclass", "escape", "hilux", "i3", "lexus", "tesla", "tiguan", "tucson", "x5", "zoe"],
    "WILDSCamelyon": [f"hospital_{number}" for number in range(5)],
    "WILDSFMoW": [f"region_{number}" for number in range(6)],
}
DOMAINS |= {name: [TEST, *SOURCES] for name in COMPOSED.values() if name.startswith("Spawrious")}

ON_RESNET = {name for name in DOMAINS if not name.endswith("MNIST")}
NEVER_AUGMENTED = {name for name in DOMAINS if name.endswith("MNIST") or name.startswith("WILDS")}


def domains_of(data: str, count: int) -> list[str]:
    return DOMAINS[data] if is_known(data, count) else [f"env{number}" for number in range(count)]


def is_known(data: str, count: int) -> bool:
    return len(DOMAINS.get(data, ())) == count


def in_our_names(data: str, count: int, folder: str, images: dict[str, int | None]) -> list[str] | None:
    """Its domains in its own order, as our runs on `folder` spell them. None if those had other data.

    `images` has the domains that our runs name, each with its size if that is known.
    """
    benchmark, ours = BENCHMARK_OF.get(data), {fold(name): name for name in images}
    sizes = {fold(name): size for name, size in images.items()}
    has_its_sizes = benchmark and sizes == {fold(name): size for name, size in benchmark.images.items()}
    if not (has_its_sizes or fold(folder) in (fold(data), benchmark and fold(benchmark.folder))):
        return None
    if not is_known(data, count):
        return sorted(images) if len(images) == count else None
    names = [ours.get(fold(name), name) for name in DOMAINS[data]]
    return names if images.keys() <= set(names) else None
