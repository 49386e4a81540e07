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


def extensions_for(pixels: str) -> tuple[str, ...]:
    """`pixels` is data.pixels."""
    return PLAIN_EXTENSIONS if pixels == "plain" else EXTENSIONS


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

    def below(path: Path) -> Iterator[str]:
        if not path.is_dir():
            yield str(path)
            return
        for folder, names in walk(path):
            for name in sorted(names):
                if name.lower().endswith(EXTENSIONS):
                    yield str(path.joinpath(*folder, name))

    if missing := [str(path) for path in paths if not os.path.lexists(path)]:
        raise UserError(f"there is no {listed(missing)}.")
    return (file for path in paths for file in below(path))


def contents(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the files, and of the folders."""
    files: list[str] = []
    folders: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                try:
                    (folders if entry.is_dir() else files).append(entry.name)
                except OSError:  # a link to itself
                    files.append(entry.name)
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}.") from None
    files = [name for name in files if name[0] != "." and name not in LITTER_FILES]
    return files, [name for name in folders if name[0] != "." and name.lower() not in LITTER]
