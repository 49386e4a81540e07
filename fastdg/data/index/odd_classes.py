"""Classes that may be none. They are judged in the index, so every layout is held to the same rules."""

import re
import shlex
from collections.abc import Collection, Iterator

from fastdg.common.errors import listed
from fastdg.config.names import NULL
from fastdg.config.schema import DataConfig
from fastdg.data.index import Index
from fastdg.data.label_sets import is_bracketed
from fastdg.data.layouts.listing import rename_key
from fastdg.data.layouts.parts import words_of
from fastdg.data.spelling import fold

NO_VALUE = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")  # exactly, as 'Na' is sodium
UNTAGGED = re.compile(
    r"(no|without|missing)(label|tag|class)s?|to(label|sort)|todo"
    r"|(un|not)(labell?ed|tagged|annotated|sorted|classified|categori[sz]ed|assigned)(images|data)?"
)
HARDLY_CLASSES = ("images", "masks", "labels", "annotations", "test", "val", "validation")
NUMBER = re.compile(r"[-+]?(?P<whole>\d*)(?P<fraction>[.,]\d+)?(e[-+]?\d+)? ?(%|[a-zµ°]{1,2})?", re.IGNORECASE)
QUANTITIES = {"age", "boneage", "price", "weight", "height", "length", "count", "score", "angle", "temperature"}
MANY_CLASSES, FEW_IMAGES = 10, 5  # the second for each class
JOINERS = (";", "|", ",", "+", "&", "/", " ")
KEEP = "If these are the classes, set data.odd_classes=keep."


def odd_classes(index: Index, config: DataConfig, known: Collection[str]) -> Iterator[str]:
    """`known` are the classes of a model. They are beyond doubt, as is any that data.rename gives its name."""
    settled = set(map(fold, [*known, *(config.rename or {}).values()])) - {NULL}
    every = index.classes_of()
    if not (names := [name for name in every if fold(name) not in settled]):
        return
    yield from _untagged(index, config, names, every)
    if garbled := [name for name in names if "\ufffd" in name]:
        yield f"the labels {listed(garbled)} were not saved as UTF-8, so letters are lost. Save them so. {KEEP}"
    column = (config.columns or {}).get("label", "")
    if not index.multilabel and (lists := [name for name in names if is_bracketed(name) and name[-1] in ")]}"]):
        yield f"the label {lists[0][:40]} is a list. To read what it lists, set data.multilabel=true. {KEEP}"
    elif doubt := _joined(names, set(every), config) or _measured(names, every, len(index.files), column):
        yield f"{doubt} {KEEP}"


def _untagged(index: Index, config: DataConfig, names: list[str], every: list[str]) -> Iterator[str]:
    are_folders = config.layout == "auto" and index.layout in ("domainbed", "single", "dassl")
    is_meant = are_folders and not all(map(NUMBER.fullmatch, every))  # a tool would have numbered them all
    is_signed = set(every) == {"-1", "1"} or "-2" in every or is_meant
    for name in names:
        keys = f"To leave its images out, set {rename_key(name, NULL)}. {KEEP}"
        if name in NO_VALUE or (name == "-1" and not is_signed) or UNTAGGED.fullmatch(fold(name).replace("-", "")):
            yield f"the class '{name}' seems to hold the images that have no label. {keys}"
        elif are_folders and name.lower() in HARDLY_CLASSES and not _has_a_counterpart(name, every):
            yield f"a folder called '{name}' is seldom a class, and the classes would be {listed(every)}. {keys}"


def _has_a_counterpart(name: str, every: list[str]) -> bool:
    """As 'masks' has in 'no_mask'."""
    return sum(name.lower().removesuffix("s") in fold(other) for other in every) > 1


def _joined(names: list[str], every: set[str], config: DataConfig) -> str | None:
    """One name that is made of two others is no sign among many, as 'baseball bat' is not."""
    for joiner in () if config.separator else JOINERS:
        pieces = {name: [each.strip() for each in name.split(joiner) if each.strip()] for name in names}
        several = [name for name in names if len(pieces[name]) > 1]
        of_classes = [name for name in several if every.issuperset(pieces[name])]
        least = 2 if joiner == " " and not config.multilabel else 1
        # Tags that never stand alone show as few words, which combine in many ways and to several lengths.
        words, lengths = {word for own in pieces.values() for word in own}, set(map(len, pieces.values()))
        are_tags = len(words) < len(names) and len(lengths) > (1 if config.multilabel else 2)
        if are_tags and joiner == " " and not config.multilabel:  # 'ace of hearts' is one class, and part of no other
            shorter = {tuple(own[:at] + own[at + 1 :]) for own in pieces.values() for at in range(len(own))}
            are_tags = 4 * sum(tuple(own) in shorter for own in pieces.values()) >= len(names)
        if are_tags or (len(of_classes) >= least and 2 * len(of_classes) > len(several)):
            key = shlex.quote(f"data.separator={'space' if joiner == ' ' else joiner}")
            example = (of_classes or several)[0]
            return f"'{example}' seems to name several classes. To part them, set data.multilabel=true {key}."
    return None


def _are_values(every: list[str], images: int, column: str) -> bool:
    """Classes may be numbered too, but then from 0 or 1 and with no gap, or else each has a fair number of images."""
    numbers = [found for name in every if (found := NUMBER.fullmatch(name)) and (found["whole"] or found["fraction"])]
    if 2 * len(numbers) <= len(every):
        return False
    if 4 * sum(bool(number["fraction"]) for number in numbers) > len(numbers):
        return len(every) > min(MANY_CLASSES, images / 2)
    is_counted = {number["whole"].lstrip("0") for number in numbers} <= {"", *map(str, range(len(every) + 1))}
    is_sparse = not is_counted and images < FEW_IMAGES * len(every)
    return len(every) > MANY_CLASSES and (is_sparse or bool(QUANTITIES.intersection(words_of(column))))


def _measured(names: list[str], every: list[str], images: int, column: str) -> str | None:
    if 2 * len(names) > len(every) and _are_values(every, images, column):
        return (
            f"the {len(every):,} labels, {listed(every)}, seem to be a measurement, and fastdg does no regression. "
            "Sort the values into a few classes, or choose another column with data.columns.label=NAME."
        )
    if len(names) >= max(MANY_CLASSES, images * 2 / 3):
        return (
            f"{images:,} images have {len(every):,} classes, nearly one each: {listed(every)}. They may be names, or "
            "a measurement, and fastdg does no regression. Choose a table's column with data.columns.label=NAME."
        )
    return None
