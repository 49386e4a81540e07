"""Files named `<domain>_<part>.txt`, with lines of `path label`: DomainNet's, and PACS's as Dassl has them."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.data.layouts.columns import find_columns
from fastdg.data.layouts.labels import SEVERAL, as_vector, whole_number
from fastdg.data.layouts.listing import ONE_DOMAIN, Listing, common_folder, lines_of
from fastdg.data.layouts.locating import locator, usual_bases
from fastdg.data.layouts.parts import PART_FILE, domain_and_part, names_a_part
from fastdg.data.layouts.survey import TITLE_LINES, Survey
from fastdg.data.layouts.walk import EXTENSIONS, contents

LIST_FOLDERS = ("", "splits", "txt", "lists")
IMAGE = "|".join(map(re.escape, EXTENSIONS))
LINE = re.compile(rf"""["']?(?P<path>.+(?:{IMAGE}))["']?(?:[\s,;]+["']?(?P<label>.*?)["']?)?[\s,;]*""", re.IGNORECASE)
AGREEING = 0.9  # of the paths, for the numbers to stand for folders

ByLabel = dict[str, list[str]]


def find_lists(survey: Survey, any_name: bool) -> list[Path]:
    for folder in filter(Path.is_dir, (survey.root / name for name in LIST_FOLDERS)):
        texts = [folder / name for name in sorted(contents(folder)[0]) if name.lower().endswith(".txt")]
        named = [path for path in texts if PART_FILE.fullmatch(path.stem)]
        if any(first_image_line(survey, path) for path in named):
            return named
        if any_name and (others := [path for path in texts if first_image_line(survey, path)]):
            return others
    return []


def first_image_line(survey: Survey, path: Path) -> int | None:
    """None if the file does not begin like a list."""
    lines = enumerate(survey.texts.first_lines(path)[:TITLE_LINES], 1)
    return next((number for number, line in lines if LINE.fullmatch(line.strip())), None)


def read_lists(survey: Survey, lists: list[Path]) -> Listing:
    root = survey.root
    listing = Listing(root, "dassl" if lists[0].stem.endswith("_kfold") else "lists", survey.config, lists)
    read = {}
    with tracked("reading lists", len(lists), "files") as advance:
        for path in lists:
            read[path] = _read(survey, path)
            advance(1)
    names = _class_names(read)
    for path, by_label in read.items():
        domain, part = domain_and_part(path)
        # With several lists, a domain that was not downloaded is an error only if it is used.
        bases = usual_bases(root, root / (domain or ""), path.parent)
        source = f"{path}, line {first_image_line(survey, path) or 1}"
        locate = locator(survey, path, bases, by_label.values(), source, needed=len(lists) == 1)
        for label, paths in by_label.items():
            name = names[path][label]
            in_several_folders = name != label and common_folder(paths) is None
            if in_several_folders and (odd := next((file for file in paths if f"/{name}/" not in f"/{file}"), None)):
                listing.warn(
                    f"{odd}{lines_of(odd, lists, survey.config)} has the number of '{name}', and counts as that"
                )
            for own, files in ({domain: paths} if domain else _by_domain_folder(paths, name)).items():
                listing.paths[own, name, part] += locate(files, (own, name, part))
        by_label.clear()
    return listing


def _read(survey: Survey, path: Path) -> ByLabel:
    by_label: ByLabel = defaultdict(list)
    title: list[str] = []
    multilabel = survey.config.multilabel
    with survey.texts.open(path) as text:
        for number, line in enumerate(text, 1):
            line = line.strip().replace("\\", "/")
            file, _, label = line.rpartition(" ")
            if label.isdigit() and file.endswith(EXTENSIONS) and line[0] not in "#\"'" and "\0" not in file:
                by_label[label].append(file)
            elif line.strip(",;\t ") and line[0] != "#":
                match = None if "\0" in line else LINE.fullmatch(line)
                label = whole_number(match["label"] or "") if match else ""
                if not multilabel and re.match(r"-?\d+[\s,;]", label):
                    raise UserError(f"{path}, line {number}: '{label[:40]}' is more than one label. {SEVERAL}")
                if match and (label or "/" in match["path"]):
                    if multilabel and len(flags := as_vector(label)) == len(title) > 1:  # as in CelebA
                        label = json.dumps(dict(zip(title, flags, strict=True)))
                    by_label[label].append(match["path"])
                elif by_label or match or re.search(IMAGE, line, re.IGNORECASE):  # otherwise a title or a header
                    raise UserError(
                        f"{path}, line {number}: expected an image's path and then its label, not {line!r}."
                    )
                else:
                    title = re.split(r"[\s,;]+", line)
                    title = title[1:] if "path" in find_columns(title[:1], {}) else title
    if not by_label:
        raise UserError(f"{path} names no image. Each line must be an image's path and then its label.")
    unlabelled = by_label.pop("", [])
    if unlabelled and by_label:
        raise UserError(f"{unlabelled[0]}{lines_of(unlabelled[0], [path], survey.config)} has no label, and others do.")
    for file in unlabelled:
        by_label[file.split("/")[-2]].append(file)
    return by_label


def _class_names(lists: dict[Path, ByLabel]) -> dict[Path, dict[str, str]]:
    """Each list's class names. Folders name the numbers in all lists or in none; a list of one class fits both."""
    found = {path: folder_names(by_label) for path, by_label in lists.items()}
    if not (unnamed := [path for path, names in found.items() if not names]):
        return found
    if named := [path for path, names in found.items() if len(names) > 1]:
        raise UserError(
            f"{unnamed[0]}: its numbers do not follow its folders, as those of {named[0]} do, so its classes cannot be "
            "matched with the others'. Mend it, or write class names in place of the numbers."
        )
    return {path: {label: label for label in by_label} for path, by_label in lists.items()}


def folder_names(by_label: ByLabel) -> dict[str, str]:
    """Each label's name, if the images lie in folders by class. The numbers' order says nothing of the names."""
    if not all(label.isdigit() for label in by_label):
        return {label: label for label in by_label}
    for depth in (2, 3):  # a class's folder may have folders of its own
        votes = {label: _commonest_folder(paths, depth) for label, paths in by_label.items()}
        names = {label: name for label, (name, _) in votes.items()}
        agreeing = sum(count for _, count in votes.values()) >= AGREEING * sum(map(len, by_label.values()))
        if agreeing and all(names.values()) and len(set(names.values())) == len(names):
            return names
    return {}


def _commonest_folder(paths: list[str], depth: int) -> tuple[str, int]:
    names: Counter[str] = Counter()
    one = common_folder(paths)
    folders = Counter(path[: path.rfind("/") + 1] for path in paths) if one is None else {one: len(paths)}
    for folder, count in folders.items():
        names[["", "", *folder.split("/")][-depth]] += count
    return names.most_common(1)[0]


def _by_domain_folder(paths: list[str], name: str) -> ByLabel:
    """For a list whose own name has no domain: the folder above the class's, unless that is a part."""
    by_domain: ByLabel = defaultdict(list)
    for path in paths:
        above, found, _ = f"/{path}".rpartition(f"/{name}/")
        folders = [folder for folder in above.split("/") if folder.strip(".") and not names_a_part(folder)]
        by_domain[folders[-1] if found and folders else ONE_DOMAIN].append(path)
    return by_domain
