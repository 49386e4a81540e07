"""What in a run's data spoils its figures. These sentences are stored with the figures, and shown wherever they are."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastdg.common.errors import listed
from fastdg.data.copies import in_groups_of, is_among
from fastdg.data.index import Index, Ints, Skipped
from fastdg.data.pixels import FEW_LEVELS, SET_RANGE, spans_by_domain
from fastdg.data.split import Split, all_rows
from fastdg.data.wilds import WILDS
from fastdg.data.wilds_split import rows_by_set

log = logging.getLogger(__name__)

UNREAD_LABELS = "unread_labels"
NEARLY_ALL = 0.95  # of the images, in one class
MANY_CLASSES = 10
KEEP_TOGETHER = "data.copies=near keeps them on one side"


class Caveat(NamedTuple):
    kind: str  # docs/formats.md lists them
    text: str


def of_data(index: Index, split: Split) -> list[Caveat]:
    train, validation, measured = map(all_rows, (split.train, split.validation, split.target))
    sources = np.concatenate([train, validation])
    return [
        *_of_labels(index, sources if len(sources) else measured),
        *_of_leaks(index, split, sources, measured),
        *_of_the_split(index, split, train, validation),
        *_of_pixels(index, split),
        *_of_wilds(index, split),
    ]


def of_skipped(index: Index, skipped: Sequence[Skipped], split: Split) -> list[Caveat]:
    targets = _target_domains(index, split)
    if count := sum(file.domain in targets for file in skipped):
        files = f"{count:,} of the target's files"
        return [Caveat("target_skipped", f"{files} could not be read, and its accuracy leaves them out.")]
    return []


def warn_of(caveats: Sequence[Caveat]) -> None:
    for caveat in caveats:
        if caveat.kind != UNREAD_LABELS:  # `data check` ends with that as its refusal
            log.warning("%s", caveat.text)


def as_json(caveats: Sequence[Caveat]) -> list[dict[str, str]]:
    return [caveat._asdict() for caveat in caveats]


def _of_labels(index: Index, rows: Ints) -> Iterator[Caveat]:
    if index.doubts:  # only a run that an earlier release began goes on with these
        yield Caveat(UNREAD_LABELS, f"The labels may be misread: {index.doubts[0].replace(f'{index.root}/', '')}")
    if index.multilabel:  # many combinations, or one common one, are usual then
        return
    sizes = np.bincount(index.label[rows], minlength=1)
    doubt = f"Are these really the classes: {listed(index.classes)}?"
    if (count := np.count_nonzero(sizes)) >= max(MANY_CLASSES, len(rows) * 2 / 3):
        yield Caveat("odd_classes", f"{len(rows):,} images have {count:,} classes, nearly one each. {doubt}")
    elif count > 1 and sizes.max() >= NEARLY_ALL * len(rows):
        largest = f"'{index.classes[sizes.argmax()]}' holds {sizes.max():,} of {len(rows):,} images"
        yield Caveat("odd_classes", f"One class, {largest}, so accuracy says little. {doubt}")


def _of_leaks(index: Index, split: Split, sources: Ints, measured: Ints) -> Iterator[Caveat]:
    if not (len(measured) and len(sources)):
        return
    target = measured if split.wilds else index.rows_of(split.target)  # it may have images that are not measured
    if len(leaked := _copies(index, target, sources)):
        counted = f"{np.isin(leaked, measured).sum():,} of the {len(measured):,} that are measured"
        text = f"{len(leaked):,} of the target's files are also in a source, such as {index.files[leaked[0]]}."
        yield Caveat("target_in_source", f"{text} This leak includes {counted}.")
    if count := in_groups_of(index, measured, sources).sum():
        text = f"{count:,} of the {len(measured):,} target images belong to a group that is also in a source."
        yield Caveat("target_group_in_source", text)


def _of_the_split(index: Index, split: Split, train: Ints, validation: Ints) -> Iterator[Caveat]:
    if not len(validation):
        return
    of_all = f"of the {len(validation):,} validation images"
    if len(copies := _copies(index, validation, train)):
        text = f"{len(copies):,} {of_all} are copies of training images, such as {index.files[copies[0]]}."
        yield Caveat("copies_in_validation", f"{text} {KEEP_TOGETHER}.")
    if count := in_groups_of(index, validation, train).sum():
        yield Caveat("group_in_validation", f"{count:,} {of_all} are of a group that is trained on. {KEEP_TOGETHER}.")
    sides = {"validation": validation, "training": train}
    if split.wilds:  # iWildCam's validation set is published without many of the species
        del sides["validation"]
    for side, rows in sides.items():
        sizes = split.class_sizes(rows)
        if lacking := [name for name, size in zip(split.classes, sizes, strict=True) if not size]:
            yield Caveat(f"class_without_{side}", f"These classes have no {side} image: {listed(lacking)}.")


def _of_pixels(index: Index, split: Split) -> Iterator[Caveat]:
    if index.plain:  # it promises only DomainBed's pixels
        return
    narrow, most_levels = [], 0
    for name, span in spans_by_domain(index, np.arange(len(index.files))).items():
        if (levels := span.levels(index.pixel_range)) < FEW_LEVELS:
            is_secret = bool(split.train) and name in _target_domains(index, split)  # its values must guide nothing
            narrow.append(name if is_secret else f"{name} ({span})")
            most_levels = max(most_levels, levels)
    if narrow:
        fate = f"keep only {most_levels} of 256 levels" if most_levels else "are not all on one scale"
        yield Caveat("narrow_range", f"The 16-bit or deeper images of {listed(narrow)} {fate}. {SET_RANGE}.")


def _of_wilds(index: Index, split: Split) -> Iterator[Caveat]:
    if not split.wilds:
        return
    data = WILDS[index.layout]
    if unlike := data.differences({name: len(rows) for name, rows in rows_by_set(index).items()}):
        text = f"This is not {data.title} as published, so its figures do not compare with WILDS's"
        yield Caveat("unlike_wilds", f"{text}: {'; '.join(unlike)}.")


def _target_domains(index: Index, split: Split) -> set[str]:
    """In WILDS, the target is a set of images from several."""
    return {index.domains[number] for number in np.unique(index.domain[all_rows(split.target)])}


def _copies(index: Index, rows: Ints, others: Ints) -> Ints:
    contents = index.headers["content"]
    return rows.compress(is_among(contents[rows], contents[others]))
