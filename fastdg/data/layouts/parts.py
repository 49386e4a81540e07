"""The parts of a data set's own split, and the names by which folders, files and cells call them."""

import re
from enum import IntFlag
from pathlib import Path

from fastdg.data import wilds


class SplitPart(IntFlag):
    """A file can be in several parts: PACS's test lists repeat the other two."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 4
    ID_VALIDATION = 8  # only WILDS has these two, from the domains that are trained on
    ID_TEST = 16


PARTS = {"train": SplitPart.TRAIN, "training": SplitPart.TRAIN, "test": SplitPart.TEST, "testing": SplitPart.TEST}
PARTS |= dict.fromkeys(["val", "valid", "validation", "crossval"], SplitPart.VALIDATION)
PARTS |= dict.fromkeys(["full", "all"], SplitPart.NONE)
PART_FILE = re.compile(rf"(?:(?P<domain>.+)[_-])?(?P<part>{'|'.join(PARTS)})(?:_kfold)?", re.IGNORECASE)
WILDS_PARTS = {
    wilds.TRAIN: SplitPart.TRAIN,
    wilds.ID_VAL: SplitPart.ID_VALIDATION,
    wilds.VAL: SplitPart.VALIDATION,
    wilds.ID_TEST: SplitPart.ID_TEST,
    wilds.TEST: SplitPart.TEST,
}


def words_of(name: str) -> list[str]:
    return re.split(r"[\W_\d]+", name.lower())


def names_a_part(folder: str) -> bool:
    """True for folders such as `val` and `train_images`."""
    return any(PARTS.get(word) for word in words_of(folder))


def part_in(path: Path | str) -> SplitPart:
    """By the last word of the path that is a part's name."""
    words = re.split(r"[-_./]", str(path).lower())
    return next((PARTS[word] for word in reversed(words) if word in PARTS), SplitPart.NONE)


def domain_and_part(path: Path) -> tuple[str | None, SplitPart]:
    """From a name such as `photo_train.txt`, `train.csv` or `photo.txt`."""
    match = PART_FILE.fullmatch(path.stem)
    return (match["domain"], PARTS[match["part"].lower()]) if match else (path.stem, SplitPart.NONE)


def are_parts(names: set[str]) -> bool:
    """True for `train_images` with `test_images`, and not for `train_station` with `test_tube`."""
    if all(name.lower() in PARTS for name in names):
        return bool(names)
    rests = {tuple(word for word in words_of(name) if word not in PARTS) for name in names}
    return all(map(names_a_part, names)) and len(rests) < len({part_in(name) for name in names})
