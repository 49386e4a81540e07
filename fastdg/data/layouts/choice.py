"""Chooses what a folder's labels are read from: lists, tables, parquet files, shards, or the names of its folders."""

from logging import INFO
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.data.layouts.folders import read_folders
from fastdg.data.layouts.listing import Listing, Note
from fastdg.data.layouts.lists import find_lists, read_lists
from fastdg.data.layouts.packed import holds_images, is_shard, read_packed
from fastdg.data.layouts.parts import PART_FILE, PARTS, SplitPart, are_parts, part_in
from fastdg.data.layouts.survey import SHARDS, TABLES, Survey
from fastdg.data.layouts.tables import TextTable, read_tables
from fastdg.data.layouts.unread import CLASS, DOMAIN, DOUBT, agree, name_pairs

MOSTLY = 0.75
LABELS_BY_CONVENTION = ("metadata", "_classes")  # what Hugging Face and Roboflow call the file


class Choice:
    """A file that plainly describes the images wins over the folders that they lie in."""

    def __init__(self, survey: Survey) -> None:
        self.survey, self.layout = survey, survey.config.layout
        self.tables = [TextTable(survey, path, survey.chosen) for path in survey.to_open(TABLES)]
        self.parquet = sorted(survey.ending_in((".parquet",)))
        self.reasons: dict[Path, Note] = {}  # for the tables that are put aside
        for path in (table.path for table in self.tables if "submission" in table.path.name.lower()):
            if "sample" in path.name.lower() or len(self.tables) > 1:
                self.reasons[path] = INFO, "by its name it holds a competition's answers, and no true labels"
        self.candidates = [table for table in self.tables if table.path not in self.reasons]
        self.usable = [table for table in self.candidates if {"path", "label"} <= set(table.columns)]

    def read(self) -> Listing:
        survey, layout = self.survey, self.layout
        if listing := self._from_the_top():
            return listing
        if layout in ("lists", "table", "parquet", "webdataset"):
            listing = self._from_anywhere() or self._from_unknown_table(insist=True)
            return listing or Listing(survey.root, layout, survey.config)
        folders, lacks_a_level = read_folders(survey)
        if layout != "auto":
            return folders
        classes = set(folders.class_sizes())
        needs_a_file = bool(survey.chosen) or len(set(map(str.lower, classes)) - set(PARTS)) < 2 or are_parts(classes)
        if needs_a_file or lacks_a_level:
            if listing := self._from_anywhere():
                return listing
            if not lacks_a_level or folders.layout == "single" or survey.chosen:
                return self._from_unknown_table(insist=needs_a_file) or folders
        return self._from_rivals(folders) or folders

    def _from_the_top(self) -> Listing | None:
        survey, layout, root = self.survey, self.layout, self.survey.root
        if layout in ("auto", "dassl", "lists") and (lists := find_lists(survey, any_name=layout == "lists")):
            return read_lists(survey, lists)
        tables = [table for table in self.usable if table.path.parent == root and table.delimiter]
        plain = [table for table in tables if not (table.is_guessed or table.holds_confidences)]
        if layout in ("auto", "table") and plain:
            return read_tables(survey, _foremost(plain))
        parquet = [path for path in self.parquet if path.parent in (root, root / "data")]
        if layout == "auto" and parquet and holds_images(parquet[0], survey.chosen):
            return read_packed(survey, "parquet", parquet)
        return None

    def _from_anywhere(self) -> Listing | None:
        """Wherever a file lies, and whatever it is called."""
        survey, layout = self.survey, self.layout
        parquet = self.parquet if layout in ("auto", "parquet") else []
        if parquet and holds_images(parquet[0], survey.chosen):
            return read_packed(survey, "parquet", parquet)
        if layout in ("auto", "webdataset") and (shards := sorted(filter(is_shard, survey.ending_in(SHARDS)))):
            return read_packed(survey, "webdataset", shards)
        if layout == "auto" and not survey.chosen and (lists := find_lists(survey, any_name=True)):
            return read_lists(survey, lists)
        if layout in ("auto", "table") and self.usable:
            return read_tables(survey, _foremost(self.usable))
        return read_packed(survey, "parquet", parquet) if parquet else None  # which says what it lacks

    def _from_unknown_table(self, insist: bool) -> Listing | None:
        """Tries the likeliest table, so that the error shows its columns."""

        def promise(table: TextTable) -> tuple[object, ...]:
            is_for_training = part_in(table.path.name) == SplitPart.TRAIN
            return table.describes_images, len(table.names) > 1, len(table.columns), is_for_training, table.length

        root = self.survey.root
        tables = [each for each in self.candidates if each.describes_images or (insist and each.path.parent == root)]
        is_wanted = tables and self.layout in ("auto", "table")
        return read_tables(self.survey, [max(tables, key=promise)]) if is_wanted else None

    def _from_rivals(self, folders: Listing) -> Listing | None:
        """The folders could be classes. Tables beside the images may win all the same, unless they are a model's."""
        classes = {name.casefold() for name in folders.class_sizes()}

        def is_rival(table: TextTable) -> bool:
            predicts = table.holds_confidences and classes & set(map(str.casefold, table.cells(table.columns["label"])))
            return not predicts and self.survey.images_beside(table.path) > 0

        if not (tables := _foremost(list(filter(is_rival, self.usable)))):
            return None
        try:
            listing = read_tables(self.survey, tables)
            roles = (CLASS, DOMAIN) if "domain" in tables[0].columns else (CLASS,)
            if all(agree(listing, folders, role) for role in roles):
                reason = INFO, "it says what the folders say. To use its names and parts, set data.layout=table"
            elif doubt := _doubt(tables[0], listing, folders):
                reason = DOUBT, f"{doubt}. To use it, set data.layout=table"
            else:
                return listing
        except UserError as error:
            reason = DOUBT, str(error).removesuffix(".")
        self.reasons |= {table.path: reason for table in tables}
        return None


def _foremost(tables: list[TextTable]) -> list[TextTable]:
    """Those nearest to the root, the parts' own if there are several, and predictions only if there is nothing else."""
    tables = [table for table in tables if not table.holds_confidences] or tables
    tables = [table for table in tables if len(table.path.parts) == len(tables[0].path.parts)]
    of_parts = [table for table in tables if PART_FILE.fullmatch(table.path.stem)]
    return of_parts if len(of_parts) > 1 else tables


def _doubt(table: TextTable, listing: Listing, folders: Listing) -> str:
    """Why a table that differs from the folders may not hold the true labels, or nothing."""
    named, present = listing.class_sizes().total(), folders.class_sizes().total()
    if 2 * named < present:
        return f"it has only {named:,} of the {present:,} images"
    if table.holds_confidences:
        return "it has a confidence column, so it may hold a model's predictions"
    if table.path.stem in LABELS_BY_CONVENTION:
        return ""
    if table.one_hot:
        return "its columns of 0 and 1 may or may not be classes"
    pairs = name_pairs(listing, folders, CLASS)
    commonest_last = sorted(pairs.items(), key=lambda item: item[1])
    alike = min(sum({pair[side]: count for pair, count in commonest_last}.values()) for side in (0, 1))
    is_alike = alike >= MOSTLY * pairs.total() or set(listing.class_sizes()) <= set(folders.class_sizes())
    return "it may hold predictions or corrections of the folders" if is_alike else ""
