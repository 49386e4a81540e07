"""Tells how the data at `data.root` is laid out, and lists it. docs/data.md shows each layout."""

import logging
import os
from pathlib import Path

from fastdg.common.errors import UserError, listed, suggest
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.choice import read_best
from fastdg.data.layouts.label_files import TABLES, LabelFiles
from fastdg.data.layouts.listing import ONE_DOMAIN, Listing
from fastdg.data.layouts.lists import read_lists
from fastdg.data.layouts.multilabel import gather_labels
from fastdg.data.layouts.parquet import read_parquet
from fastdg.data.layouts.parts import are_parts, names_a_part
from fastdg.data.layouts.shards import SHARDS, is_shard, read_shards
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.table import read_tables
from fastdg.data.layouts.table_header import read_header
from fastdg.data.layouts.unlabelled import leave_out_unlabelled
from fastdg.data.layouts.unread import Unread
from fastdg.data.layouts.walk import contents
from fastdg.data.layouts.wilds import read_wilds
from fastdg.data.layouts.wilds_release import wilds_in

log = logging.getLogger(__name__)

EXPECTED = (
    "a folder of <domain>/<class>/<image> or <class>/<image>, or one with lists, a table, parquet files or shards"
)
FILE_LAYOUTS = {"parquet": (".parquet",), "lists": (".txt",), "table": TABLES, "webdataset": SHARDS}
MOST_WATCHED = 10_000  # folders, where their names are not the labels. Each image may have its own


def list_images(root: Path, config: DataConfig) -> Listing:
    wilds = wilds_in(root, config)
    if wilds and config.multilabel:
        raise UserError(f"{wilds.title} has one class for each image. Set data.multilabel=false.")
    try:
        if wilds:
            listing = read_wilds(root, wilds)
        else:
            listing = _list_folder(root, config) if root.is_dir() else _list_file(root, config)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or root}: {error.strerror}.") from None
    if config.multilabel:
        gather_labels(listing, config.separator)
    elif not (listing.is_from_folders or wilds):
        leave_out_unlabelled(listing, config)
    for level, message in (*listing.notes, *((logging.WARNING, each) for each in _idle_keys(listing, config))):
        log.log(level, "%s", message)
    if not listing.paths:
        layout = "" if config.layout == "auto" else f" that fit data.layout={config.layout}"
        raise UserError(f"no images in {root}{layout}. data.root must be {EXPECTED}.")
    classes = set(listing.class_sizes())
    if config.layout == "auto" and listing.is_from_folders and are_parts(classes):
        raise UserError(f"the classes in {root} would be {listed(sorted(classes))}. data.root must be {EXPECTED}.")
    return listing


def _list_folder(root: Path, config: DataConfig) -> Listing:
    survey = Survey(root)
    files = LabelFiles(survey, config.columns or {}, config.multilabel)
    unread = Unread(files)
    listing = read_best(files, config, unread.reasons)
    folders = survey.folders
    if listing.annotations:
        _compare_with_folders(listing, survey)
        folders = sorted(folders, key=len)[:MOST_WATCHED]
    elif survey.error:
        raise survey.error
    unread.account_for(listing, layout_is_chosen=config.layout != "auto")
    listing.watched += [*(root.joinpath(*folder) for folder in folders), *unread.opened]
    return listing


def _compare_with_folders(listing: Listing, survey: Survey) -> None:
    """Warns if the folders hold more than the listing: a stray CSV may have been read, or a list may be missing."""
    present, named = survey.sizes, listing.class_sizes().total()
    used = {path.rpartition("/")[0] for paths in listing.paths.values() for path in paths}
    unused = [folder for folder in present if folder and "/".join(folder) not in used]
    files = listed([str(path.relative_to(survey.root)) for path in listing.annotations])
    has_two_levels = any(len(folder) > 1 for folder in present)
    cure = ". To read the folders instead, set data.layout=domainbed" if has_two_levels else ""
    if survey.total > 1.1 * named or sum(present[folder] for folder in unused) > survey.total / 20:
        example = f", and none in {listed(['/'.join(folder) for folder in unused])}" if unused else ""
        listing.warn(f"{files}: only some of the {survey.total:,} images here are named{example}{cure}")
    elif {domain for domain, _, _ in listing.paths} == {ONE_DOMAIN}:
        above = {folder[-2] for folder in present if len(folder) > 1}
        if len(above := {name for name in above if not names_a_part(name)}) > 1:
            listing.warn(f"{files}: no domain is named, so {listed(sorted(above))} are one{cure}")


def _idle_keys(listing: Listing, config: DataConfig) -> list[str]:
    messages = []
    if config.columns and not (listing.containers or listing.layout == "table"):
        messages.append(f"data.columns has no effect, since the data is laid out as {listing.layout}")
    if config.legend and not listing.legend:
        messages.append("data.legend has no effect, since the labels do not come from a table")
    if unused := sorted(set(config.parts or ()) - listing.split_names):
        messages.append(f"data.parts has names that no column of the split has: {listed(unused)}")
    return messages


def _list_file(path: Path, config: DataConfig) -> Listing:
    if not path.exists():
        siblings = []
        if os.access(path.parent, os.R_OK) and path.parent.is_dir():
            siblings = [name for names in contents(path.parent) for name in names]
        hint = f" In {path.parent}: {suggest(path.name, siblings)}" if siblings else ""
        raise UserError(f"no data: looked in {path}, which does not exist. Set data.root to {EXPECTED}.{hint}")
    layout, survey = config.layout, Survey(path.parent)
    if layout == "auto":
        layout = next((name for name, endings in FILE_LAYOUTS.items() if path.name.lower().endswith(endings)), "")
    if layout == "parquet":
        return read_parquet(path.parent, [path], config)
    if layout == "table":
        return read_tables(survey, [read_header(path, config.columns or {}, survey, config.multilabel)], config)
    if layout == "lists":
        return read_lists(survey, [path])
    if layout == "webdataset" and is_shard(path):
        return read_shards(path.parent, [path], config)
    cure = "Save a spreadsheet as CSV, and unpack an archive"
    raise UserError(f"no data: {path} is not a folder, a table, a list, a parquet file or a shard. {cure}.")
