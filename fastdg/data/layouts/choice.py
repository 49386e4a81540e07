"""Chooses what a folder's labels are read from: lists, tables, parquet files, shards, or the names of its folders."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from fastdg.common.errors import UserError, listed
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.annotations import NAME
from fastdg.data.layouts.folders import read_folders
from fastdg.data.layouts.label_files import LISTS, LabelFiles
from fastdg.data.layouts.listing import Listing
from fastdg.data.layouts.lists import find_lists, first_image_line, read_lists
from fastdg.data.layouts.parquet import holds_images, read_parquet
from fastdg.data.layouts.parts import PARTS, SplitPart, are_parts, part_in
from fastdg.data.layouts.shards import SHARDS, is_shard, read_shards
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.table import read_tables
from fastdg.data.layouts.table_header import Table
from fastdg.data.layouts.unread import Concern, Reason

MOST_LISTS = 10  # that are compared with the folders
DOMAIN, CLASS = 0, 1  # in a `Place`
MOSTLY = 0.75
LABELS_BY_CONVENTION = ("metadata", "_classes")  # what Hugging Face and Roboflow call the file


def read_best(files: LabelFiles, config: DataConfig, reasons: dict[Path, Reason]) -> Listing:
    """A file that plainly describes the images wins over the folders that they lie in.

    A file that is tried and put aside gets its reason in `reasons`.
    """
    survey, layout = files.survey, config.layout
    root, tables = survey.root, files.usable_tables()
    if layout in ("auto", "dassl", "lists") and (lists := find_lists(survey, any_name=layout == "lists")):
        return read_lists(survey, lists, config.multilabel)
    if layout in ("auto", "table") and (plain := [table for table in tables if _is_plain(table, root)]):
        return read_tables(survey, _foremost(plain), config)
    parquet = sorted(path for path in files.ending_in((".parquet",)) if path.parent in (root, root / "data"))
    if layout == "auto" and parquet and holds_images(parquet[0], files.chosen):
        return read_parquet(survey, parquet, config)
    if layout in ("lists", "table", "parquet", "webdataset"):
        return _from_any_file(files, config) or _from_unknown_table(files, config, insist=True) or Listing(root, layout)

    folders, lacks_a_level = read_folders(survey, config)
    if layout != "auto":
        return folders
    sizes = folders.class_sizes()
    has_no_classes = len({name.lower() for name in sizes} - set(PARTS)) < 2 or are_parts(set(sizes))
    if config.columns or has_no_classes or lacks_a_level:
        if listing := _from_any_file(files, config):
            return listing
        if not lacks_a_level or folders.layout == "single" or config.columns:
            return _from_unknown_table(files, config, insist=has_no_classes or bool(config.columns)) or folders
    reasons |= _lists_that_agree(files, folders)
    rivals = _rivals(files, folders)
    outcome = _against_the_folders(survey, rivals, config, folders) if rivals else folders
    if isinstance(outcome, Listing):
        return outcome
    reasons |= dict.fromkeys((table.path for table in rivals), outcome)
    return folders


def _is_plain(table: Table, root: Path) -> bool:
    return table.path.parent == root and bool(table.delimiter) and not (table.is_guessed or table.holds_confidences)


def _from_any_file(files: LabelFiles, config: DataConfig) -> Listing | None:
    """Wherever it lies, and whatever it is called."""
    survey, layout = files.survey, config.layout
    parquet, tables = sorted(files.ending_in((".parquet",))), _foremost(files.usable_tables())
    if layout in ("auto", "parquet") and parquet and holds_images(parquet[0], files.chosen):
        return read_parquet(survey, parquet, config)
    if layout in ("auto", "webdataset") and (shards := sorted(filter(is_shard, files.ending_in(SHARDS)))):
        return read_shards(survey.root, shards, config)
    if layout == "auto" and not config.columns and (lists := find_lists(survey, any_name=True)):
        return read_lists(survey, lists, config.multilabel)
    if layout in ("auto", "table") and tables:
        return read_tables(survey, tables, config)
    if layout in ("auto", "parquet") and parquet:
        return read_parquet(survey, parquet, config)  # which says what it lacks
    return None


def _from_unknown_table(files: LabelFiles, config: DataConfig, insist: bool) -> Listing | None:
    """Tries the likeliest table, so that the error shows its columns."""
    survey = files.survey

    def promise(table: Table) -> tuple[object, ...]:
        is_for_training = part_in(table.path.name) == SplitPart.TRAIN
        return table.describes(survey), len(table.names) > 1, len(table.columns), is_for_training, table.length

    tables = [table for table in files.tables if not files.is_submission(table)]
    tables = [table for table in tables if table.describes(survey) or (insist and table.path.parent == survey.root)]
    if config.layout not in ("auto", "table") or not tables:
        return None
    return read_tables(survey, [max(tables, key=promise)], config)


def _foremost(tables: list[Table]) -> list[Table]:
    """Those nearest to the root, the parts' own if there are several, and predictions only if there is nothing else."""
    tables = [table for table in tables if not table.holds_confidences] or tables
    tables = [table for table in tables if len(table.path.parts) == len(tables[0].path.parts)]
    of_parts = [table for table in tables if NAME.fullmatch(table.path.stem)]
    return of_parts if len(of_parts) > 1 else tables


def _lists_that_agree(files: LabelFiles, folders: Listing) -> dict[Path, Reason]:
    agreeing = []
    for path in files.ending_in(LISTS)[:MOST_LISTS]:
        with suppress(UserError, OSError):  # it is then named as any other file is
            is_a_list = path.is_file() and first_image_line(path, files.survey.texts)
            if is_a_list and _agree(read_lists(files.survey, [path], False), folders, with_domains=False):
                agreeing.append(path)
    return dict.fromkeys(agreeing, (Concern.NONE, "it says what the folders say"))


def _rivals(files: LabelFiles, folders: Listing) -> list[Table]:
    """The tables that lie beside their images, and are not a model's predictions of the folders' classes."""
    survey, classes = files.survey, {name.casefold() for name in folders.class_sizes()}

    def is_rival(table: Table) -> bool:
        folder = table.path.parent.relative_to(survey.root).parts
        predicts = table.holds_confidences and classes & {label.casefold() for label in table.values("label")}
        return not predicts and any(each[: len(folder)] == folder for each in survey.sizes)

    return _foremost(list(filter(is_rival, files.usable_tables())))


def _against_the_folders(survey: Survey, tables: list[Table], config: DataConfig, folders: Listing) -> Listing | Reason:
    """The folders could be classes. Gives the tables' listing if that should win all the same, or else why not."""
    to_keep_folders = "To take the folders for the classes, set data.layout=folders"
    is_conventional = tables[0].path.stem in LABELS_BY_CONVENTION
    try:
        listing = read_tables(survey, tables, config)
    except UserError as error:
        if is_conventional:
            raise UserError(f"{error} {to_keep_folders}.") from None
        return Concern.DOUBT, str(error).removesuffix(".")
    if _agree(listing, folders, with_domains="domain" in tables[0].columns):
        return Concern.NONE, "it says what the folders say. To use its names and parts, set data.layout=table"
    named, present = listing.class_sizes().total(), folders.class_sizes().total()
    if 2 * named < present:
        return Concern.DOUBT, f"it has only {named:,} of the {present:,} images. To use it, set data.layout=table"
    if tables[0].one_hot and not is_conventional:
        return Concern.DOUBT, "its columns of 0 and 1 may or may not be classes. To use them, set data.layout=table"
    if _resembles(listing, folders) and not is_conventional:
        return Concern.DOUBT, "it may hold predictions or corrections of the folders. To use it, set data.layout=table"
    if tables[0].holds_confidences:
        raise UserError(
            f"{tables[0].path} has a confidence column, so it may hold a model's predictions. But its labels, "
            f"{listed(sorted(listing.class_sizes()))}, are not the folders' names. To train on them, set "
            f"data.layout=table. {to_keep_folders}."
        )
    return listing


def _agree(listing: Listing, folders: Listing, with_domains: bool) -> bool:
    """Whether the two sort the images alike, even if one has numbers where the other has names."""
    for role in (DOMAIN, CLASS) if with_domains else (CLASS,):
        pairs = _pairs(listing, folders, role)
        ours, theirs = ({pair[side] for pair in pairs} for side in (0, 1))
        is_swapped = any(own != other and own in theirs for own, other in pairs)
        if not pairs or is_swapped or not len(pairs) == len(ours) == len(theirs):
            return False
    return True


def _resembles(listing: Listing, folders: Listing) -> bool:
    """Whether the labels are the folders' classes, by their names or because most images are sorted alike."""
    pairs = _pairs(listing, folders, CLASS)
    commonest_last = sorted(pairs.items(), key=lambda item: item[1])
    alike = [sum({pair[side]: count for pair, count in commonest_last}.values()) for side in (0, 1)]
    return min(alike) >= MOSTLY * pairs.total() or set(listing.class_sizes()) <= set(folders.class_sizes())


def _pairs(listing: Listing, folders: Listing, role: int) -> Counter[tuple[str, str]]:
    """How many images have each pair of names: the listing's and the folders'."""
    theirs = {path: str(place[role]) for place, paths in folders.paths.items() for path in paths}
    ours = ((str(place[role]), path) for place, paths in listing.paths.items() for path in paths)
    return Counter((name, theirs[path]) for name, path in ours if path in theirs)
