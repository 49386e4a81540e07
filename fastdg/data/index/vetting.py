"""What a run should say about its data before it starts, and what it should refuse."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from fastdg.common.errors import MOST_NAMED, UserError, listed
from fastdg.config.names import NULL
from fastdg.config.schema import DataConfig
from fastdg.data.index import Index, Skipped
from fastdg.data.index.headers import Encoding
from fastdg.data.index.names import check_overlap
from fastdg.data.index.odd_classes import odd_classes
from fastdg.data.layouts.listing import rename_key
from fastdg.data.wilds import WILDS

log = logging.getLogger(__name__)

ALWAYS_ALLOWED = 3  # bad files in a domain, however small it is


def vet(index: Index, config: DataConfig) -> None:
    log.info("%s images in %s, laid out as %s", f"{len(index.files):,}", index.root, index.layout)
    refuse_unfit(index, config)
    for file in index.skipped[:MOST_NAMED]:
        log.warning("skipped %s: %s", index.root / file.path, file.reason)
    if len(index.skipped) > MOST_NAMED:
        log.warning("skipped %d more files. `fastdg data check` lists them", len(index.skipped) - MOST_NAMED)
    warn_of_pixels(index)
    if index.layout in WILDS:  # no camera trap sees every species
        return
    for domain, lacking in list(missing_classes(index).items())[:MOST_NAMED]:
        log.warning("%s has no images of %s", domain, listed(lacking))


def warn_of_pixels(index: Index) -> None:
    if cut_short := truncated(index):
        log.warning("these files are cut short, and are used as far as they go: %s", listed(cut_short))
    if index.pixel_range and not index.headers["deep"].any():
        log.warning("data.pixel_range has no effect, since no image here has more than 8 bits a channel")


def refuse_unfit(index: Index, config: DataConfig) -> None:
    if index.skipped and not len(index.files):
        raise UserError(f"none of the {len(index.skipped):,} image files can be read. {_example(index, index.skipped)}")
    refuse_bad_files(index, index.skipped, index.sizes(), config)
    if index.layout not in WILDS:  # its classes are numbered across all the domains
        check_overlap({domain: set(by_class) for domain, by_class in index.counts().items()}, config.min_overlap)
    if index.multilabel and index.layout not in ("table", "lists", "parquet", "webdataset"):
        _refuse_copies_in_two_folders(index)


def refuse_doubts(index: Index, config: DataConfig, known: Collection[str] = ()) -> None:
    """Stops where the labels may be misread. A run that has begun keeps its reading, so this is apart from `vet`.

    `known` are the classes of the model that is to be measured, if there is one.
    """
    doubts = list(dict.fromkeys(index.doubts))
    if index.layout not in WILDS:
        doubts += _unreadable_classes(index, config)
        if config.odd_classes == "refuse" and not doubts:  # a wrong reading makes odd classes of its own
            doubts += odd_classes(index, config, known)
    if doubts:
        raise UserError(listed(doubts, "\n"))


def _unreadable_classes(index: Index, config: DataConfig) -> Iterator[str]:
    """data.bad_limit counts by domain, where the loss of a small class would pass."""
    readable = index.counts()
    everywhere = set(index.classes_of())
    lost: dict[tuple[str, str], list[Skipped]] = defaultdict(list)
    for file in index.skipped:
        for name in index.classes_in(file.label):
            lost[file.domain, name].append(file)
    for (domain, name), bad in lost.items():
        size = len(bad) + readable.get(domain, {}).get(name, 0)
        if len(bad) > max(0.5, config.bad_limit) * size and (len(bad) > ALWAYS_ALLOWED or name not in everywhere):
            yield (
                f"{len(bad):,} of the {size:,} files of the class '{name}' in '{domain}' cannot be read. "
                f"{_example(index, bad)} Restore them, or leave the class out with {rename_key(name, NULL)}. To go on "
                "without just those files, set data.bad_limit=1."
            )


def _refuse_copies_in_two_folders(index: Index) -> None:
    """Each copy would teach that the image lacks the other's class."""
    order = np.lexsort((index.headers["content"], index.domain))
    is_copy = (np.diff(index.headers["content"][order]) == 0) & (np.diff(index.domain[order]) == 0)
    if len(clashes := np.flatnonzero(is_copy & (np.diff(index.label[order]) != 0))):
        first, second = (index.files[row] for row in order[clashes[0] : clashes[0] + 2])
        raise UserError(
            f"{first} and {second} are one image with different labels. With data.multilabel=true, keep it once, "
            "in a folder that names all its classes, such as 'cat,dog'. Or list the labels in a table."
        )


def refuse_bad_files(index: Index, bad: list[Skipped], sizes: Counter[str], config: DataConfig) -> None:
    """`sizes` counts each domain's files, the bad ones too."""
    if bad and config.strict:
        named = listed([f"{index.root / file.path} ({file.reason})" for file in bad], "; ")
        raise UserError(f"data.strict=true refuses files that cannot be read: {named}.")
    for domain, count in Counter(file.domain for file in bad).items():
        if count > max(ALWAYS_ALLOWED, config.bad_limit * sizes[domain]):
            example = _example(index, [file for file in bad if file.domain == domain])
            raise UserError(
                f"{count:,} of the {sizes[domain]:,} files of '{domain}' cannot be read, which is more than "
                f"data.bad_limit={config.bad_limit} allows. {example} Restore them, or raise that key."
            )


def truncated(index: Index) -> list[str]:
    return [index.files[row] for row in np.flatnonzero(index.headers["encoding"] == Encoding.TRUNCATED).tolist()]


def missing_classes(index: Index) -> dict[str, list[str]]:
    classes = index.classes_of()
    lacking = {domain: [name for name in classes if name not in has] for domain, has in index.counts().items()}
    return {domain: names for domain, names in lacking.items() if names}


def _example(index: Index, bad: list[Skipped]) -> str:
    return f"One is {index.root / bad[0].path}: {bad[0].reason}."
