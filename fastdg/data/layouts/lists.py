"""Files named `<domain>_<part>.txt`, with lines of `path label`: DomainNet's, and PACS's as Dassl has them."""

import logging
import re
from collections import Counter, defaultdict
from pathlib import Path

from fastdg.data.layouts.columns import whole_number
from fastdg.data.layouts.listing import (
    IMAGE_FOLDERS,
    NAME,
    ONE_DOMAIN,
    PARTS,
    Listing,
    common_folder,
    domain_and_part,
    first_lines,
    locator,
)
from fastdg.data.layouts.walk import EXTENSIONS, contents
from fastdg.errors import UserError, listed
from fastdg.text import open_text
from fastdg.tracking import tracked

log = logging.getLogger(__name__)

LIST_FOLDERS = ("", "splits", "txt", "lists")
IMAGE = "|".join(map(re.escape, EXTENSIONS))
LINE = re.compile(rf"""["']?(?P<path>.+(?:{IMAGE}))["']?(?:[\s,;]+["']?(?P<label>.*?)["']?)?[\s,;]*""", re.IGNORECASE)
AGREEING = 0.9  # of the lines, for the numbers to be named after folders

ByLabel = dict[str, list[str]]


def find_lists(root: Path, any_name: bool) -> list[Path]:
    for folder in filter(Path.is_dir, (root / name for name in LIST_FOLDERS)):
        texts = [folder / name for name in sorted(contents(folder)[0]) if name.lower().endswith(".txt")]
        named = [path for path in texts if NAME.fullmatch(path.stem)]
        if any(map(_names_images, named)):
            return named
        if any_name and (others := list(filter(_names_images, texts))):
            return others
    return []


def read_lists(root: Path, lists: list[Path]) -> Listing:
    listing = Listing(root, "dassl" if lists[0].stem.endswith("_kfold") else "lists", lists)
    read = {}
    with tracked("reading lists", len(lists)) as advance:
        for path in lists:
            read[path] = _read(path)
            advance(1)
    names = {path: found for path, by_label in read.items() if (found := _folder_names(by_label))}
    for path, by_label in read.items():
        domain, part = domain_and_part(path)
        bases = [root, *(root / name for name in (*IMAGE_FOLDERS, domain or "")), path.parent, root.parent]
        sample = [file for paths in by_label.values() for file in paths[:3]]
        # With several lists, a domain that was not downloaded is an error only if it is used.
        locate = locator(root, bases, sample, str(path), needed=len(lists) == 1)
        for label, paths in by_label.items():
            name = names[path][label] if len(names) == len(lists) else label
            unlike = paths if name != label and common_folder(paths) is None else ()
            if odd := next((file for file in unlike if f"/{name}/" not in f"/{file}"), None):
                log.warning("%s%s has the number of '%s', and counts as that", odd, listing.where(odd), name)
            for their_domain, files in ({domain: paths} if domain else _by_domain_folder(paths, name)).items():
                listing.groups[their_domain, name, part] += locate(files)
        by_label.clear()
    _note_unlisted(listing)
    return listing


def _read(path: Path) -> ByLabel:
    by_label: ByLabel = defaultdict(list)
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            line = line.strip().replace("\\", "/")
            file, _, label = line.rpartition(" ")
            if label.isdigit() and file.endswith(EXTENSIONS) and line[0] not in "#\"'" and "\0" not in file:
                by_label[label].append(file)
            elif line.strip(",;\t ") and line[0] != "#":
                match = None if "\0" in line else LINE.fullmatch(line)
                if match and (match["label"] or "/" in match["path"]):
                    by_label[whole_number(match["label"] or "")].append(match["path"])
                elif by_label or match or re.search(IMAGE, line, re.IGNORECASE):  # otherwise a title or a header
                    raise UserError(
                        f"{path}, line {number}: expected an image's path and then its label, not {line!r}."
                    )
    if not by_label:
        raise UserError(f"{path} names no image. Each line must be an image's path and then its label.")
    unlabelled = by_label.pop("", [])
    if unlabelled and by_label:
        raise UserError(
            f"{unlabelled[0]}{Listing(path.parent, '', [path]).where(unlabelled[0])} has no label, and others do."
        )
    for file in unlabelled:
        by_label[file.split("/")[-2]].append(file)
    return by_label


def _folder_names(by_label: ByLabel) -> dict[str, str] | None:
    """Each number's name, if the images lie in folders by class. The numbers' order says nothing of the names."""
    if not all(label.isdigit() for label in by_label):
        return {label: label for label in by_label}
    for depth in (2, 3):  # a class's folder may have folders of its own
        votes = {label: _commonest_folder(paths, depth) for label, paths in by_label.items()}
        names = {label: name for label, (name, _) in votes.items()}
        agreeing = sum(count for _, count in votes.values()) >= AGREEING * sum(map(len, by_label.values()))
        if agreeing and all(names.values()) and len(set(names.values())) == len(names):
            return names
    return None


def _commonest_folder(paths: list[str], depth: int) -> tuple[str, int]:
    names: Counter[str] = Counter()
    one = common_folder(paths)
    folders = Counter(path[: path.rfind("/") + 1] for path in paths) if one is None else {one: len(paths)}
    for folder, count in folders.items():
        names[["", "", *folder.split("/")][-depth]] += count
    return names.most_common(1)[0]


def _by_domain_folder(paths: list[str], name: str) -> ByLabel:
    """For a list whose own name has no domain: the folder above the class's, unless that is a part."""
    groups: ByLabel = defaultdict(list)
    for path in paths:
        above, found, _ = f"/{path}".rpartition(f"/{name}/")
        folders = [folder for folder in above.split("/") if folder.strip(".") and folder.lower() not in PARTS]
        groups[folders[-1] if found and folders else ONE_DOMAIN].append(path)
    return groups


def _names_images(path: Path) -> bool:
    return any(LINE.fullmatch(line.strip()) for line in first_lines(path))


def _note_unlisted(listing: Listing) -> None:
    """A domain whose lists are missing would otherwise drop out unseen."""
    used = {paths[0].partition("/")[0] for paths in listing.groups.values()}
    unlisted = sorted({*contents(listing.root)[1]} - used - {*LIST_FOLDERS})
    if unlisted and used <= {domain for domain, _, _ in listing.groups}:
        log.warning(
            "no list covers %s. To read the folders and not the lists, set data.layout=domainbed", listed(unlisted)
        )
