"""Finds the files below a folder. Links are followed, and hidden and system files are left out."""

import os
from collections.abc import Iterator
from pathlib import Path

from fastdg.common.errors import UserError, listed

# torchvision's ImageFolder takes these. Another list would give another split than DomainBed's.
PLAIN_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
EXTENSIONS = (*PLAIN_EXTENSIONS, ".gif", ".jfif", ".jpe", ".mpo", ".pbm", ".pnm", ".avif", ".heic", ".heif")
LITTER = {"__macosx", "__pycache__", "$recycle.bin", "#recycle", "@eadir", "system volume information", "lost+found"}
LITTER_FILES = {"Thumbs.db", "desktop.ini", "Desktop.ini"}

Folder = tuple[str, ...]  # the names that lead to it from the root


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def walk(root: Path) -> Iterator[tuple[Folder, list[str]]]:
    """The folders in sorted order, each with the unsorted names of its files."""
    pending: list[tuple[Folder, tuple[Path, ...]]] = [((), (root.resolve(),))]
    while pending:
        folder, trail = pending.pop()
        files, folders = contents(root.joinpath(*folder))
        yield folder, files
        for name in sorted(folders, reverse=True):
            real = trail[-1] / name
            if real.is_symlink():
                real = real.resolve()
            if not any(passed.is_relative_to(real) for passed in trail):  # a link may lead back up
                pending.append(((*folder, name), (*trail, real)))


def image_paths(paths: list[Path]) -> Iterator[str]:
    """The files among `paths`, and the images in the folders, a folder at a time."""

    def below(path: Path) -> Iterator[Path]:
        for folder, names in walk(path):
            yield from (path.joinpath(*folder, name) for name in sorted(filter(is_image, names)))

    if missing := [str(path) for path in paths if not os.path.lexists(path)]:
        raise UserError(f"there is no {listed(missing)}.")
    return (str(file) for path in paths for file in (below(path) if path.is_dir() else [path]))


def contents(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the files, and of the folders."""

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot list {folder}: {error.strerror}.")

    _, folders, files = next(os.walk(folder, onerror=refuse))
    files = [name for name in files if name[0] != "." and name not in LITTER_FILES]
    return files, [name for name in folders if name[0] != "." and name.lower() not in LITTER]
