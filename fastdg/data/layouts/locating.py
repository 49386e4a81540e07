"""Finds the image that a line of a list or a cell of a table means."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.common.paths import path_from, user_path
from fastdg.data.layouts.listing import Place
from fastdg.data.layouts.parts import SplitPart, part_in
from fastdg.data.layouts.survey import Survey, stem_of
from fastdg.data.layouts.walk import is_image

PROBED = 200  # paths
ABSOLUTE = re.compile(r"[/~]|\.\./|\w+:/")  # also with a drive, or as a URL

Locate = Callable[[list[str], Place], list[str]]  # it makes paths count from the root
Move = Callable[[str], str]  # from a path on another machine to the one here


def locator(
    survey: Survey,
    file: Path,
    bases: Sequence[Path],
    lists: Iterable[list[str]],
    source: str,
    needed: bool = True,
    column: str = "id",
) -> Locate:
    """Takes the base from which the most paths are found. If none is, they may be ids, which are looked for by name."""
    paths = [path for some in lists for path in some[:3]]
    sample = [_tidy(path) for path in paths[:: max(1, len(paths) // PROBED)]]
    found = [sum(_is_file(base / _as_stored(base, path)) for path in sample) for base in bases]
    if not max(found):
        if needed and any(_named(survey, path) for path in sample):
            return lambda ids, place: [_by_name(survey, file, column, _tidy(each), place) for each in ids]
        if moved := _from_elsewhere(survey, bases, sample, needed):
            return _one_to_one(moved, file)
        if needed:
            raise UserError(
                f"{source}: '{sample[0]}' is not in {bases[0]}, and nor are the other files. "
                "Paths must be absolute, or count from that folder."
            )
    base = bases[found.index(max(found))]
    prefix = "" if base == survey.root else f"{path_from(survey.root, base)}/"

    def locate(paths: list[str], place: Place) -> list[str]:
        together = "\0".join(paths)
        if "\\" in together or "./" in together or "//" in together:
            paths = list(map(_tidy, paths))
        if not together.isascii():
            paths = [path if path.isascii() else _as_stored(base, path) for path in paths]
        return [path if path[0] == "/" or path[1:3] == ":/" else prefix + path for path in paths] if prefix else paths

    return locate


def _from_elsewhere(survey: Survey, bases: Sequence[Path], sample: list[str], needed: bool) -> Move | None:
    """For paths that were written on another machine, and end as those of the images here do."""
    below = [base.relative_to(survey.root).parts for base in bases if base.is_relative_to(survey.root)]

    @cache
    def folder_here(folder: str) -> tuple[str, ...] | None:
        endings = (tuple(form.split("/")[at:]) for at in range(folder.count("/") + 2) for form in _forms(folder))
        return next((base + end for end in endings for base in below if base + end in survey.sizes), None)

    def by_folder(path: str) -> str:
        folder, _, name = path.rpartition("/")
        here = folder_here(folder)
        return path if here is None else _as_stored(survey.root, "/".join([*here, name]))

    def by_last(count: int, path: str) -> str:
        """The folders above those have other names here. One that names another part holds other images."""
        part = part_in(Path(path).parent.name) or part_in(Path(path).parent.parent.name)
        found = _named(survey, "/".join(path.split("/")[-count:]))
        found = [own for own in found if not part or part_in(Path(own).parent) in (part, SplitPart.NONE)]
        return found[0] if len(found) == 1 else path

    ways: list[Move] = [by_folder]
    if needed and ABSOLUTE.match(sample[0]):
        ways += [partial(by_last, count) for count in range(sample[0].count("/"), 0, -1)]
    return next((way for way in ways if 2 * sum(_is_file(survey.root / way(p)) for p in sample) >= len(sample)), None)


def _one_to_one(moved: Move, file: Path) -> Locate:
    origins: dict[str, str] = {}

    def locate(path: str) -> str:
        here = moved(path)
        if origins.setdefault(here, path) != path:
            cause = f"'{origins[here]}' and '{path}' are not here, and both end as {here} does"
            raise UserError(f"{file}: {cause}. Make the paths count from that file's folder.")
        return here

    return lambda paths, _: [locate(_tidy(path)) for path in paths]


def file_in(bases: Iterable[Path], cell: str) -> Path | None:
    """For a table whose images lie under no one root."""
    places = (base / user_path(form) for base in bases for path in (cell, _tidy(cell)) for form in _forms(path))
    return next(filter(_is_file, places), None)


def usual_bases(root: Path, *others: Path) -> list[Path]:
    return [root, root / "images", root / "kfold", *others, root.parent]


def _named(survey: Survey, cell: str) -> list[str]:
    """The images whose paths end as the cell does. It may lack the file's ending."""
    for form in _forms(cell):
        paths = survey.by_stem.get(stem_of(form), [])
        if found := [path for path in paths if f"/{_as_far_as(path, form)}".endswith(f"/{form}")]:
            return found
    return []


def _as_far_as(path: str, cell: str) -> str:
    return path if is_image(cell) else path.rpartition(".")[0]


def _by_name(survey: Survey, table: Path, column: str, cell: str, place: Place) -> str:
    """An id that names no image stays as it is, and is then skipped as a missing file."""
    found, tables_part = _named(survey, cell), part_in(table.relative_to(survey.root))
    if tables_part == SplitPart.TRAIN:  # a competition may number its test images from 0 again
        found = [path for path in found if part_in(Path(path).parent) != SplitPart.TEST]
    if len(found) < 2:
        return found[0] if found else cell

    domain, label, part = place
    hints: list[Callable[[Path], bool]] = [
        lambda folder: (survey.root / folder).is_relative_to(table.parent),
        lambda folder: part_in(folder) == (part or tables_part),
        lambda folder: domain in folder.parts,
        lambda folder: label in folder.parts,
        lambda folder: "image" in str(folder).lower() and "mask" not in str(folder).lower(),
    ]
    for fits in hints:
        found = [path for path in found if fits(Path(path).parent)] or found
    if len(found) > 1:
        first, second, *_ = sorted(found, key=lambda path: (part_in(Path(path).parent) == SplitPart.TEST, path))
        pattern = f"{{{column}}}".join(first.rsplit(cell, 1))
        raise UserError(
            f"{table}: '{cell}' may be {first} or {second}. Say which, as in data.columns.path='{pattern}'."
        )
    return found[0]


def _is_file(path: Path) -> bool:
    """A link that leads nowhere counts. Unlike Path's methods, these two raise nothing for a name that is too long."""
    return os.path.lexists(path) and not os.path.isdir(path)  # noqa: PTH112


def _tidy(path: str) -> str:
    return re.sub(r"(?<![^/])\./|(?<=/)/", "", path.replace("\\", "/")) or "."


def _forms(path: str) -> list[str]:
    """macOS writes é as two characters in a file's name, and as one in a spreadsheet."""
    return [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]


def _as_stored(base: Path, path: str) -> str:
    return next((form for form in _forms(path) if os.path.lexists(base / form)), path)
