"""Tells how the data at `data.root` is laid out, and lists it. docs/data.md shows each layout."""

import os
from itertools import chain
from pathlib import Path

from fastdg.common.errors import UserError, listed, suggest
from fastdg.config.schema import DataConfig
from fastdg.config.spelling import COMPOSED
from fastdg.data.layouts.choice import Choice
from fastdg.data.layouts.folders import doubt_other_formats
from fastdg.data.layouts.labels import gather_labels
from fastdg.data.layouts.listing import DETECTED, ONE_DOMAIN, Listing, log_notes
from fastdg.data.layouts.lists import read_lists
from fastdg.data.layouts.mnist import read_mnist
from fastdg.data.layouts.packed import is_shard, read_packed
from fastdg.data.layouts.parts import are_parts, names_a_part
from fastdg.data.layouts.spawrious import read_spawrious
from fastdg.data.layouts.survey import SHARDS, TABLES, Survey
from fastdg.data.layouts.tables import TextTable, read_tables
from fastdg.data.layouts.unread import name_unread
from fastdg.data.layouts.walk import contents
from fastdg.data.layouts.wilds import read_wilds, wilds_in

EXPECTED = (
    "a folder of <domain>/<class>/<image> or <class>/<image>, or one with lists, a table, parquet files or shards"
)
FILE_LAYOUTS = {"parquet": (".parquet",), "lists": (".txt",), "table": TABLES, "webdataset": SHARDS}
MOST_WATCHED = 10_000  # folders, where their names are not the labels. Each image may have its own


def list_images(root: Path, config: DataConfig) -> Listing:
    """The listing's notes are left for the caller to log."""
    if config.layout in COMPOSED:
        if config.multilabel:
            raise UserError(f"{COMPOSED[config.layout]} has one class for each image. Set data.multilabel=false.")
        return (read_mnist if config.layout.endswith("mnist") else read_spawrious)(root, config)
    wilds = wilds_in(root, config)
    survey = Survey(root if wilds or os.path.isdir(root) else root.parent, config)  # noqa: PTH112 (it raises nothing)
    try:
        if wilds:
            listing = read_wilds(survey, wilds)
        else:
            listing = _list_folder(survey) if survey.root == root else _list_file(survey, root)
        if config.multilabel and listing.layout != "table":  # a table's legend has needed that already
            gather_labels(listing)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or root}: {error.strerror}.") from None
    except UserError as error:  # a wrong guess at the encoding may be the cause
        causes = [doubt for path, doubt in survey.texts.unsure.items() if str(path) in str(error)]
        raise UserError(" ".join([str(error), *causes])) from None
    if not (config.multilabel or listing.is_from_folders or wilds):
        listing.leave_out_unlabelled()
    read = (*listing.annotations, listing.legend)
    listing.doubts[:0] = [doubt for path, doubt in survey.texts.unsure.items() if path in read]
    _find_idle_keys(listing, config)

    classes = set(listing.class_sizes())
    if not classes or (config.layout in DETECTED and listing.is_from_folders and are_parts(classes)):
        log_notes(listing.notes)
        fit = "" if config.layout == "auto" else f" that fit data.layout={config.layout}"
        cause = f"the classes in {root} would be {listed(sorted(classes))}" if classes else f"no images in {root}{fit}"
        raise UserError(f"{cause}. data.root must be {EXPECTED}.")
    return listing


def _list_folder(survey: Survey) -> Listing:
    choice = Choice(survey)
    listing, folders = choice.read(), list(survey.folders)
    if listing.annotations:
        _compare_with_folders(listing, survey)
        folders = sorted(folders, key=len)[:MOST_WATCHED]
    elif survey.error:
        raise survey.error
    elif listing.is_from_folders:
        doubt_other_formats(listing, survey)
    name_unread(listing, survey, choice.tables, choice.reasons)
    listing.watched += [survey.root.joinpath(*folder) for folder in folders]
    return listing


def _compare_with_folders(listing: Listing, survey: Survey) -> None:
    """Warns if the folders hold more than the listing: a stray CSV may have been read, or a list may be missing."""
    present, classes = survey.sizes, listing.class_sizes()
    used = {path.rpartition("/")[0] for paths in listing.paths.values() for path in paths}
    unused = [folder for folder in present if folder and "/".join(folder) not in used]
    files, named = listed([str(path.relative_to(survey.root)) for path in listing.annotations]), classes.total()
    above = {folder[-2] for folder in present if len(folder) > 1}
    cure = ". To read the folders instead, set data.layout=folders" if above else ""
    by_class = sum(size for folder, size in present.items() if not classes.keys().isdisjoint(folder))
    if survey.config.layout == "auto" and listing.layout == "table" and by_class > 2 * named:
        listing.doubts.append(
            f"{files} has only {named:,} of the {survey.total:,} images here, which lie in folders of its classes. To "
            "use only those, set data.layout=table. To read the folders, set data.layout=folders."
        )
    elif survey.total > 1.1 * named or sum(present[folder] for folder in unused) > survey.total / 20:
        example = f", and none in {listed(['/'.join(folder) for folder in unused])}" if unused else ""
        listing.warn(f"{files}: only some of the {survey.total:,} images here are named{example}{cure}")
    elif listing.domains == {ONE_DOMAIN} and len(names := [name for name in above if not names_a_part(name)]) > 1:
        listing.warn(f"{files}: no domain is named, so {listed(sorted(names))} are one{cure}")


def _find_idle_keys(listing: Listing, config: DataConfig) -> None:
    if config.columns and not (listing.containers or listing.layout == "table"):
        cure = "Remove that key, or make the table data.root"
        listing.doubts.append(f"data.columns has no effect, since the data is laid out as {listing.layout}. {cure}.")
    if config.legend and not listing.legend:
        listing.doubts.append("data.legend has no effect, since the labels do not come from a table. Remove that key.")
    if unused := sorted(set(config.parts or ()) - listing.split_names):
        listing.warn(f"data.parts has names that no column of the split has: {listed(unused)}")


def _list_file(survey: Survey, path: Path) -> Listing:
    if not path.exists():
        siblings = [*chain(*contents(path.parent))] if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
        hint = f" In {path.parent}: {suggest(path.name, siblings)}" if siblings else ""
        raise UserError(f"no data: looked in {path}, which does not exist. Set data.root to {EXPECTED}.{hint}")
    if (layout := survey.config.layout) == "auto":
        layout = next((name for name, endings in FILE_LAYOUTS.items() if path.name.lower().endswith(endings)), "")
    if layout == "table":
        return read_tables(survey, [TextTable(survey, path, survey.chosen)])
    if layout == "lists":
        return read_lists(survey, [path])
    if layout == "parquet" or (layout == "webdataset" and is_shard(path)):
        return read_packed(survey, layout, [path])
    cure = "Save a spreadsheet as CSV, and unpack an archive"
    raise UserError(f"no data: {path} is not a folder, a table, a list, a parquet file or a shard. {cure}.")
