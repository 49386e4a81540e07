"""Files named `<domain>_<part>.txt`, with lines of `path label`: DomainNet's, and PACS's as Dassl has them."""

import json
import re
from collections import defaultdict
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.common.text import Texts
from fastdg.common.tracking import tracked
from fastdg.data.layouts.annotations import NAME, TITLE_LINES, ByLabel, domain_and_part, folder_names
from fastdg.data.layouts.columns import find_columns, whole_number
from fastdg.data.layouts.flags import as_vector
from fastdg.data.layouts.listing import ONE_DOMAIN, Listing, common_folder
from fastdg.data.layouts.locating import locator, usual_bases
from fastdg.data.layouts.parts import names_a_part
from fastdg.data.layouts.rows import SEVERAL
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.walk import EXTENSIONS, contents

LIST_FOLDERS = ("", "splits", "txt", "lists")
IMAGE = "|".join(map(re.escape, EXTENSIONS))
LINE = re.compile(rf"""["']?(?P<path>.+(?:{IMAGE}))["']?(?:[\s,;]+["']?(?P<label>.*?)["']?)?[\s,;]*""", re.IGNORECASE)


def find_lists(survey: Survey, any_name: bool) -> list[Path]:
    for folder in filter(Path.is_dir, (survey.root / name for name in LIST_FOLDERS)):
        texts = [folder / name for name in sorted(contents(folder)[0]) if name.lower().endswith(".txt")]
        named = [path for path in texts if NAME.fullmatch(path.stem)]
        if any(first_image_line(path, survey.texts) for path in named):
            return named
        if any_name and (others := [path for path in texts if first_image_line(path, survey.texts)]):
            return others
    return []


def read_lists(survey: Survey, lists: list[Path], multilabel: bool) -> Listing:
    root = survey.root
    listing = Listing(root, "dassl" if lists[0].stem.endswith("_kfold") else "lists", lists, texts=survey.texts)
    read = {}
    with tracked("reading lists", len(lists), "files") as advance:
        for path in lists:
            read[path] = _read(path, survey.texts, multilabel)
            advance(1)
    names = _class_names(read)
    for path, by_label in read.items():
        domain, part = domain_and_part(path)
        # With several lists, a domain that was not downloaded is an error only if it is used.
        bases = usual_bases(root, root / (domain or ""), path.parent)
        source = f"{path}, line {first_image_line(path, survey.texts) or 1}"
        locate = locator(survey, path, bases, by_label.values(), source, needed=len(lists) == 1)
        for label, paths in by_label.items():
            name = names[path][label]
            in_several_folders = name != label and common_folder(paths) is None
            if in_several_folders and (odd := next((file for file in paths if f"/{name}/" not in f"/{file}"), None)):
                listing.warn(f"{odd}{listing.where(odd)} has the number of '{name}', and counts as that")
            by_domain = {domain: paths} if domain else _by_domain_folder(paths, name)
            for their_domain, files in by_domain.items():
                place = their_domain, name, part
                listing.paths[place] += locate(files, place)
        by_label.clear()
    return listing


def _read(path: Path, texts: Texts, multilabel: bool) -> ByLabel:
    by_label: ByLabel = defaultdict(list)
    title: list[str] = []
    with texts.open(path) as text:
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
                    expected = "an image's path and then its label"
                    raise UserError(f"{path}, line {number}: expected {expected}, not {line!r}.")
                else:
                    title = re.split(r"[\s,;]+", line)
                    title = title[1:] if "path" in find_columns(title[:1], {}) else title
    if not by_label:
        raise UserError(f"{path} names no image. Each line must be an image's path and then its label.")
    unlabelled = by_label.pop("", [])
    if unlabelled and by_label:
        where = Listing(path.parent, "", [path]).where(unlabelled[0])
        raise UserError(f"{unlabelled[0]}{where} has no label, and others do.")
    for file in unlabelled:
        by_label[file.split("/")[-2]].append(file)
    return by_label


def _class_names(lists: dict[Path, ByLabel]) -> dict[Path, dict[str, str]]:
    """Each list's class names. Folders name the numbers in all lists or in none; a list of one class fits both."""
    found = {path: folder_names(by_label) for path, by_label in lists.items()}
    unnamed = [path for path, names in found.items() if names is None]
    if not unnamed:
        return {path: names for path, names in found.items() if names}
    if named := [path for path, names in found.items() if names and len(names) > 1]:
        raise UserError(
            f"{unnamed[0]}: its numbers do not follow its folders, as those of {named[0]} do, so its classes cannot be "
            "matched with the others'. Mend it, or write class names in place of the numbers."
        )
    return {path: {label: label for label in by_label} for path, by_label in lists.items()}


def _by_domain_folder(paths: list[str], name: str) -> ByLabel:
    """For a list whose own name has no domain: the folder above the class's, unless that is a part."""
    by_domain: ByLabel = defaultdict(list)
    for path in paths:
        above, found, _ = f"/{path}".rpartition(f"/{name}/")
        folders = [folder for folder in above.split("/") if folder.strip(".") and not names_a_part(folder)]
        by_domain[folders[-1] if found and folders else ONE_DOMAIN].append(path)
    return by_domain


def first_image_line(path: Path, texts: Texts) -> int | None:
    """None if the file does not begin like a list."""
    lines = enumerate(texts.first_lines(path)[:TITLE_LINES], 1)
    return next((number for number, line in lines if LINE.fullmatch(line.strip())), None)
