"""All the files below the data's root, from one walk that is made when it is first needed."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdg.common.errors import UserError
from fastdg.common.text import Texts
from fastdg.common.tracking import tracked
from fastdg.data.layouts.walk import EXTENSIONS, Folder, walk


class Survey:
    def __init__(self, root: Path, texts: Texts) -> None:
        self.root, self.texts = root, texts
        self.error: UserError | None = None  # what ended the walk. A list or a table may not need that folder

    @cached_property
    def _names(self) -> dict[Folder, str]:
        """Joined, since a string for each of millions of names would take three times the memory."""
        found = {}
        with tracked("listing files", unit="files") as advance:
            try:
                for folder, names in walk(self.root):
                    found[folder] = "\0".join(names)
                    advance(len(names))
            except UserError as error:
                self.error = error
        return found

    def __iter__(self) -> Iterator[tuple[Folder, list[str]]]:
        return ((folder, names.split("\0") if names else []) for folder, names in self._names.items())

    @property
    def folders(self) -> list[Folder]:
        return list(self._names)

    @cached_property
    def sizes(self) -> dict[Folder, int]:
        """The number of images in each folder that has any."""
        return {folder: size for folder, names in self if (size := sum(map(is_image, names)))}

    @cached_property
    def total(self) -> int:
        return sum(self.sizes.values())

    def names_an_image(self, cell: str) -> bool:
        """Whether a cell looks like an image's path, or is the name of one without its ending."""
        if is_image(cell):
            return True
        wanted, stems = hash(stem_of(cell)), self._hashed_stems
        position = int(stems.searchsorted(wanted))
        return position < len(stems) and int(stems[position]) == wanted

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        """The images' paths, by their names without the ending."""
        found = defaultdict(list)
        for folder, names in self:
            for name in filter(is_image, names):
                found[stem_of(name)].append("/".join([*folder, name]))
        return dict(found)

    @cached_property
    def _hashed_stems(self) -> NDArray[np.int64]:
        stems = (hash(name.rpartition(".")[0]) for _, names in self for name in names if is_image(name))
        return np.sort(np.fromiter(stems, np.int64))


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def stem_of(path: str) -> str:
    """An id may have dots of its own, so only an image's ending is removed."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name
