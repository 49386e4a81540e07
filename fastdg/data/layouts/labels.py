"""How a label may be written: as a name, a number, a list of classes, or a flag for each class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from fastdg.common.errors import UserError
from fastdg.data.label_sets import NO_CLASS, joined, split_label
from fastdg.data.layouts.listing import Listing, lines_of
from fastdg.data.layouts.parts import SplitPart

WORDS = {"true": 1, "false": 0, "": 0}
ANSWERS = {"yes": 1, "no": 0, "y": 1, "n": 0, "present": 1, "absent": 0, "positive": 1, "negative": 0}
UNCERTAIN = {"refuse": False, "absent": False, "present": True, "drop": None}  # what -1 is, by data.uncertain
SEVERAL = "If an image may have any number of classes, set data.multilabel=true."


def whole_number(name: str) -> str:
    """A spreadsheet or pandas may write the class 3 as 3.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


@lru_cache(1024)
def as_flag(cell: str) -> int | None:
    """1, 0 or -1. None if the cell is no flag."""
    try:
        return {1.0: 1, 0.0: 0, -1.0: -1}.get(float(cell.replace(",", ".")))
    except ValueError:
        return WORDS.get(cell.strip().lower())


def as_answer(cell: str) -> int | None:
    """Yes and no are flags too, but only in a column that is known to hold flags."""
    return ANSWERS.get(cell.strip().lower(), as_flag(cell))


def as_vector(label: str) -> list[str]:
    """The flags in a label such as [1, 0, 1], 1 0 1 or 101. Empty if it has anything else."""
    cells = list(label) if re.fullmatch("[01]{3,}", label) else re.findall(r"""[^][()\s,;|'"]+""", label)
    return [] if None in map(as_flag, cells) else cells


def vector_length(sizes: Counter[str]) -> int:
    """0 unless the labels have a place for each class. As classes' numbers, nearly every image would have both."""
    lengths: Counter[int] = Counter()
    for label, size in sizes.items():
        if cells := as_vector(label):
            lengths[len(cells)] += size
        elif label.strip("[]() ") and label != NO_CLASS:
            return 0
    usual = max(lengths, key=lengths.__getitem__, default=0)
    return usual if usual > 1 and lengths[usual] >= (0.9 if usual > 2 else 1) * lengths.total() else 0


def meanings(cells: Iterable[str], uncertain: str, source: object) -> dict[str, bool | None]:
    """Whether each flag of a file gives its class. None leaves the image out. `uncertain` is data.uncertain."""
    flags = {cell: flag for cell in set(cells) if (flag := as_answer(cell)) is not None}
    if uncertain == "refuse" and {0, -1} <= set(flags.values()):
        raise UserError(
            f"{source}: its flags have -1 as well as 0 or a blank, so -1 may mean 'uncertain'. Set "
            "data.uncertain=absent or data.uncertain=present, or leave those images out with data.uncertain=drop."
        )
    return {cell: UNCERTAIN[uncertain] if flag < 0 else bool(flag) for cell, flag in flags.items()}


def gather_labels(listing: Listing) -> None:
    """Gives each image all its classes as one label of `label_sets`, in however many places it is listed."""
    source = next(iter(listing.annotations + listing.containers), listing.root)
    length, flags = vector_length(listing.class_sizes()), {}
    for label, example in {label: paths[0] for (_, label, _), paths in listing.paths.items()}.items():
        try:
            flags[label] = _flags_in(label, length, listing)
        except UserError as error:
            raise UserError(f"{source}{lines_of(example, listing.annotations, listing.config)}: {error}") from None
    gives = meanings((cell for own in flags.values() for cell in own.values()), listing.config.uncertain, source)

    classes: dict[str, set[str | None]] = defaultdict(set)  # None is one of which the label is uncertain
    places: dict[tuple[str, SplitPart], dict[str, None]] = defaultdict(dict)
    for (domain, label, part), paths in listing.paths.items():
        names = [name if gives[cell] else None for name, cell in flags[label].items() if gives[cell] is not False]
        places[domain, part] |= dict.fromkeys(paths)
        for path in paths:
            classes[path].update(names)
    listing.paths.clear()
    for (domain, part), own in places.items():
        for path in own:
            if None not in classes[path]:
                listing.paths[domain, joined(filter(None, classes[path])), part].append(path)


def _flags_in(label: str, length: int, listing: Listing) -> dict[str, str]:
    """By class. `length` is that of the listing's vectors, if it has any."""
    if length and (cells := as_vector(label)):
        if len(cells) != length:
            raise UserError(f"the label {label[:40]} has {len(cells)} flags, and the others have {length}.")
        return {str(place): cell for place, cell in enumerate(cells)}
    found = split_label(label, listing.config.separator)
    if isinstance(found, list):
        return dict.fromkeys(found if listing.is_from_folders else map(whole_number, found), "1")
    if None in map(as_answer, found.values()):
        raise UserError(f"the label {label[:40]} is no list of names, and no 0 or 1 for each class.")
    return found
