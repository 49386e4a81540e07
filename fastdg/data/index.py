"""`ROOT/<domain>/<class>/*` as one table of images, with one class list for all domains."""

import hashlib
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdg.data.images import UNREADABLE, read_header, why_unreadable
from fastdg.errors import UserError, suggest
from fastdg.paths import user_path

log = logging.getLogger(__name__)

Ints = NDArray[np.int64]

# The ones that torchvision's ImageFolder takes. Another list would give another split than DomainBed's.
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
LAYOUT = "ROOT/<domain>/<class>/<image>"
HEADERS_PER_TASK = 512
MOST_NAMED = 10


@dataclass(frozen=True)
class Index:
    """A row for each image, in ImageFolder's order: by domain, class and file name."""

    root: Path
    domains: list[str]
    classes: list[str]
    files: list[str]  # relative to root
    domain: Ints  # [N]
    label: Ints  # [N]
    size: Ints  # [N, 2]: width, height
    encoding: Ints  # [N]
    digest: Ints  # [N], of the file

    def path(self, row: int) -> str:
        return f"{self.root}/{self.files[row]}"

    def contents(self) -> dict[str, tuple[int, str]]:
        """For each "domain/class", how many images it has and a digest of them, in order. No path is part of it."""
        starts = np.flatnonzero(np.diff(self.domain, prepend=-1) | np.diff(self.label, prepend=-1))
        return {
            f"{self.domains[self.domain[row]]}/{self.classes[self.label[row]]}": (
                len(digests),
                hashlib.sha256(digests.astype("<i8").tobytes()).hexdigest()[:16],
            )
            for row, digests in zip(starts, np.split(self.digest, starts[1:]), strict=True)
        }


def build_index(root: str | Path) -> Index:
    root = user_path(root).absolute()
    _check_root(root)
    try:
        found = [
            (domain.name, kind.name, file)
            for domain in _subfolders(root)
            for kind in _subfolders(domain)
            for file in _images_below(kind, root)
        ]
    except OSError as error:
        raise UserError(f"cannot list {error.filename}: {error.strerror}.") from None
    if not found:
        raise UserError(f"no images in {root}. data.root must be laid out as {LAYOUT}{_layout_hint(root)}.")

    headers = _read_headers(root, [file for _, _, file in found])
    readable = headers[:, 0] > 0
    if not readable.any():
        raise UserError(f"none of the {len(found)} image files in {root} can be read.")
    domain_names, class_names, files = zip(*(row for row, ok in zip(found, readable, strict=True) if ok), strict=True)
    domains, domain = _number(domain_names)
    classes, label = _number(class_names)
    for folder in _subfolders(root):
        if folder.name not in domains:
            log.warning("%s is not a domain: it has no <class>/<image> below it", folder)
    headers = headers[readable]
    return Index(root, domains, classes, list(files), domain, label, headers[:, :2], headers[:, 2], headers[:, 3])


def _check_root(root: Path) -> None:
    if root.is_dir():
        return
    siblings = [folder.name for folder in _subfolders(root.parent)] if os.access(root.parent, os.R_OK) else []
    hint = f" In {root.parent}: {suggest(root.name, siblings)}" if siblings and not root.exists() else ""
    problem = "is not a folder" if root.exists() else "does not exist"
    raise UserError(f"no data: looked in {root}, which {problem}. Set data.root to a folder of {LAYOUT}.{hint}")


def _layout_hint(root: Path) -> str:
    if any(next(_images_below(folder, root), None) for folder in _subfolders(root)):
        return ", and its images are one level too high. If this folder is a single domain, put it in one of its own"
    return f", with images ending in {' '.join(EXTENSIONS)}"


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if _visible(entry.name) and entry.is_dir()]
    return [folder / name for name in sorted(names)]


def _images_below(folder: Path, root: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    listed, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=fail):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(filter(_visible, folders))  # a link may lead back up
        if real not in seen:
            listed.append((parent, names))
        seen.add(real)
    for parent, names in sorted(listed):
        prefix = Path(parent).relative_to(root).as_posix()
        yield from (f"{prefix}/{n}" for n in sorted(names) if _visible(n) and n.lower().endswith(EXTENSIONS))


def _read_headers(root: Path, files: list[str]) -> Ints:
    """[N, 4]: width, height, encoding, digest. The row of an unreadable file is zero."""
    headers = np.zeros((len(files), 4), np.int64)
    problems: dict[str, str] = {}

    def read(start: int) -> None:
        for row, file in enumerate(files[start : start + HEADERS_PER_TASK], start):
            try:
                headers[row] = read_header(root / file)
            except UNREADABLE as error:
                problems[file] = why_unreadable(error)

    log.info("reading the headers of %s images in %s", f"{len(files):,}", root)
    with ThreadPoolExecutor(max_workers=8) as pool:  # threads hide a network disk's latency
        list(pool.map(read, range(0, len(files), HEADERS_PER_TASK)))
    for file in sorted(problems)[:MOST_NAMED]:
        log.warning("skipped %s: %s", root / file, problems[file])
    if len(problems) > MOST_NAMED:
        log.warning("skipped %d more unreadable files", len(problems) - MOST_NAMED)
    return headers


def _number(names: tuple[str, ...]) -> tuple[list[str], Ints]:
    position = {name: number for number, name in enumerate(sorted(set(names)))}
    return list(position), np.array([position[name] for name in names], np.int64)
