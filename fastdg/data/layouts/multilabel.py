"""Gathers all the classes of each image, whether one label names them or the image is listed once for each."""

from collections import defaultdict

from fastdg.data.label_sets import joined, members, split_label
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.parts import SplitPart

ALREADY_JOINED = ("table", "parquet")


def gather_labels(listing: Listing, separator: str | None) -> None:
    classes: dict[str, set[str]] = defaultdict(set)
    places: dict[tuple[str, SplitPart], dict[str, None]] = defaultdict(dict)
    for (domain, label, part), paths in listing.paths.items():
        names = members(label) if listing.layout in ALREADY_JOINED else split_label(label, separator)
        places[domain, part] |= dict.fromkeys(paths)
        for path in paths:
            classes[path].update(names)
    listing.paths.clear()
    for (domain, part), own in places.items():
        for path in own:
            listing.paths[domain, joined(classes[path]), part].append(path)
