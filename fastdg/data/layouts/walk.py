"""Finds the files below a folder. Links are followed, and litter is left out."""

import os
from collections.abc import Iterator
from pathlib import Path

from fastdg.errors import UserError
from fastdg.tracking import tracked

# torchvision's ImageFolder takes these. Another list would give another split than DomainBed's.
PLAIN_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
# Pillow cannot read the last two, and they are here so that they are named as skipped.
EXTENSIONS = (*PLAIN_EXTENSIONS, ".gif", ".jfif", ".jpe", ".mpo", ".pbm", ".pnm", ".avif", ".heic", ".heif")
LITTER = {"__macosx", "__pycache__", "$recycle.bin", "#recycle", "@eadir", "system volume information", "lost+found"}
LITTER_FILES = {"Thumbs.db", "desktop.ini", "Desktop.ini"}

Folder = tuple[str, ...]  # the names that lead to it from the root


def walk(root: Path) -> Iterator[tuple[Folder, list[str]]]:
    """Each folder with the names of its files, in no order."""
    pending: list[tuple[Folder, tuple[Path, ...]]] = [((), (root.resolve(),))]
    with tracked("listing files") as advance:
        while pending:
            folder, trail = pending.pop()
            files, folders = contents(root.joinpath(*folder))
            advance(len(files))
            yield folder, files
            for name in folders:
                real = trail[-1] / name
                if real.is_symlink():
                    real = real.resolve()
                if not any(passed.is_relative_to(real) for passed in trail):  # a link may lead back up
                    pending.append(((*folder, name), (*trail, real)))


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
