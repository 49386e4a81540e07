"""Gathers all the classes of each image, whether one label names them or the image is listed once for each."""

from collections import defaultdict

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data.label_sets import joined, split_label
from fastdg.data.layouts.columns import whole_number
from fastdg.data.layouts.flags import as_vector, meanings, vector_length
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.parts import SplitPart


def gather_labels(listing: Listing, config: DataConfig) -> None:
    """Replaces the labels as the data writes them by those of `label_sets`."""
    names_of = _classes_by_label(listing, config)
    classes: dict[str, set[str | None]] = defaultdict(set)
    places: dict[tuple[str, SplitPart], dict[str, None]] = defaultdict(dict)
    for (domain, label, part), paths in listing.paths.items():
        places[domain, part] |= dict.fromkeys(paths)
        for path in paths:
            classes[path].update(names_of[label])
    listing.paths.clear()
    for (domain, part), own in places.items():
        for path in own:
            if None not in classes[path]:
                listing.paths[domain, joined(filter(None, classes[path])), part].append(path)


def _classes_by_label(listing: Listing, config: DataConfig) -> dict[str, list[str | None]]:
    """None is a class of which the label is uncertain."""
    examples = {label: paths[0] for (_, label, _), paths in listing.paths.items()}
    source = str(next(iter(listing.annotations + listing.containers), listing.root))
    length = vector_length(listing.class_sizes())

    def refusal(label: str, cause: str) -> UserError:
        return UserError(f"{source}{listing.where(examples[label])}: {cause}")

    def parse(label: str) -> list[str] | dict[str, str]:
        if length and (cells := as_vector(label)):
            if len(cells) != length:
                raise UserError(f"the label {label[:40]} has {len(cells)} flags, and the others have {length}.")
            return {str(place): cell for place, cell in enumerate(cells)}
        return split_label(label, config.separator)

    found: dict[str, list[str | None]] = {}
    flagged: dict[str, dict[str, str]] = {}
    for label in examples:
        try:
            parsed = parse(label)
        except UserError as error:
            raise refusal(label, str(error)) from None
        if isinstance(parsed, dict):
            flagged[label] = parsed
        else:
            found[label] = [name if listing.is_from_folders else whole_number(name) for name in parsed]
    gives = meanings((cell for flags in flagged.values() for cell in flags.values()), config.uncertain, source)
    for label, flags in flagged.items():
        if not set(flags.values()) <= gives.keys():
            raise refusal(label, f"the label {label[:40]} is no list of names, and no 0 or 1 for each class.")
        found[label] = [name if gives[cell] else None for name, cell in flags.items() if gives[cell] is not False]
    return found
