"""Tells how the data at `data.root` is laid out, and lists it. docs/data.md shows each layout."""

import logging
import os
from pathlib import Path

from fastdg.common.errors import UserError, listed, suggest
from fastdg.common.text import Texts
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.choice import read_best
from fastdg.data.layouts.label_files import TABLES, LabelFiles
from fastdg.data.layouts.listing import ONE_DOMAIN, Listing
from fastdg.data.layouts.lists import read_lists
from fastdg.data.layouts.multilabel import gather_labels
from fastdg.data.layouts.other_formats import doubt_other_formats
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
    texts = Texts(config.encoding)
    try:
        if wilds:
            listing = read_wilds(root, wilds, texts)
        else:
            listing = _list_folder(Survey(root, texts), config) if root.is_dir() else _list_file(root, config, texts)
        if config.multilabel and listing.layout != "table":  # a table's legend has needed that already
            gather_labels(listing, config)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or root}: {error.strerror}.") from None
    except UserError as error:  # a wrong guess at the encoding may be the cause
        causes = [doubt for path, doubt in texts.unsure.items() if str(path) in str(error)]
        raise UserError(" ".join([str(error), *causes])) from None
    if not (config.multilabel or listing.is_from_folders or wilds):
        leave_out_unlabelled(listing, config)
    listing.doubts[:0] = [
        doubt for path, doubt in texts.unsure.items() if path in (*listing.annotations, listing.legend)
    ]
    _find_idle_keys(listing, config)
    for level, message in listing.notes:
        log.log(level, "%s", message)
    if not listing.paths:
        layout = "" if config.layout == "auto" else f" that fit data.layout={config.layout}"
        raise UserError(f"no images in {root}{layout}. data.root must be {EXPECTED}.")
    classes = set(listing.class_sizes())
    if config.layout in ("auto", "folders") and listing.is_from_folders and are_parts(classes):
        raise UserError(f"the classes in {root} would be {listed(sorted(classes))}. data.root must be {EXPECTED}.")
    return listing


def _list_folder(survey: Survey, config: DataConfig) -> Listing:
    files = LabelFiles(survey, config.columns or {}, config.multilabel)
    unread = Unread(files)
    listing = read_best(files, config, unread.reasons)
    folders = survey.folders
    if listing.annotations:
        _compare_with_folders(listing, survey, config)
        folders = sorted(folders, key=len)[:MOST_WATCHED]
    elif survey.error:
        raise survey.error
    elif listing.is_from_folders:
        doubt_other_formats(listing, survey, config)
    unread.account_for(listing, layout_is_chosen=config.layout != "auto")
    listing.watched += [*(survey.root.joinpath(*folder) for folder in folders), *unread.opened]
    return listing


def _compare_with_folders(listing: Listing, survey: Survey, config: DataConfig) -> None:
    """Warns if the folders hold more than the listing: a stray CSV may have been read, or a list may be missing."""
    present, named = survey.sizes, listing.class_sizes().total()
    used = {path.rpartition("/")[0] for paths in listing.paths.values() for path in paths}
    unused = [folder for folder in present if folder and "/".join(folder) not in used]
    files = listed([str(path.relative_to(survey.root)) for path in listing.annotations])
    has_two_levels = any(len(folder) > 1 for folder in present)
    cure = ". To read the folders instead, set data.layout=folders" if has_two_levels else ""
    classes = set(listing.class_sizes())
    by_class = [folder for folder in present if classes & set(folder)]
    if config.layout == "auto" and listing.layout == "table" and sum(map(present.__getitem__, by_class)) > 2 * named:
        listing.doubts.append(
            f"{files} has only {named:,} of the {survey.total:,} images here, which lie in folders of its classes. To "
            "use only those, set data.layout=table. To read the folders, set data.layout=folders."
        )
    elif survey.total > 1.1 * named or sum(present[folder] for folder in unused) > survey.total / 20:
        example = f", and none in {listed(['/'.join(folder) for folder in unused])}" if unused else ""
        listing.warn(f"{files}: only some of the {survey.total:,} images here are named{example}{cure}")
    elif {domain for domain, _, _ in listing.paths} == {ONE_DOMAIN}:
        above = {folder[-2] for folder in present if len(folder) > 1}
        if len(above := {name for name in above if not names_a_part(name)}) > 1:
            listing.warn(f"{files}: no domain is named, so {listed(sorted(above))} are one{cure}")


def _find_idle_keys(listing: Listing, config: DataConfig) -> None:
    if config.columns and not (listing.containers or listing.layout == "table"):
        cure = "Remove that key, or make the table data.root"
        listing.doubts.append(f"data.columns has no effect, since the data is laid out as {listing.layout}. {cure}.")
    if config.legend and not listing.legend:
        listing.doubts.append("data.legend has no effect, since the labels do not come from a table. Remove that key.")
    if unused := sorted(set(config.parts or ()) - listing.split_names):
        listing.warn(f"data.parts has names that no column of the split has: {listed(unused)}")


def _list_file(path: Path, config: DataConfig, texts: Texts) -> Listing:
    if not path.exists():
        siblings = []
        if os.access(path.parent, os.R_OK) and path.parent.is_dir():
            siblings = [name for names in contents(path.parent) for name in names]
        hint = f" In {path.parent}: {suggest(path.name, siblings)}" if siblings else ""
        raise UserError(f"no data: looked in {path}, which does not exist. Set data.root to {EXPECTED}.{hint}")
    layout, survey = config.layout, Survey(path.parent, texts)
    if layout == "auto":
        layout = next((name for name, endings in FILE_LAYOUTS.items() if path.name.lower().endswith(endings)), "")
    if layout == "parquet":
        return read_parquet(survey, [path], config)
    if layout == "table":
        return read_tables(survey, [read_header(path, config.columns or {}, survey, config.multilabel)], config)
    if layout == "lists":
        return read_lists(survey, [path], config.multilabel)
    if layout == "webdataset" and is_shard(path):
        return read_shards(path.parent, [path], config)
    cure = "Save a spreadsheet as CSV, and unpack an archive"
    raise UserError(f"no data: {path} is not a folder, a table, a list, a parquet file or a shard. {cure}.")
