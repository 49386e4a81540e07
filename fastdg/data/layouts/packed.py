"""Files that hold their images: Hugging Face's parquet files, and WebDataset's shards.

One image cannot be read quickly from such a file, so they are all copied once into the cache.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fastdg.common.cached_folders import cached_folder
from fastdg.common.errors import UserError, first_line
from fastdg.common.paths import cache_folder
from fastdg.common.text import parse_json
from fastdg.common.tracking import tracked
from fastdg.data.layouts.columns import SAMPLED_ROWS, Row, Table, as_cell, find_columns
from fastdg.data.layouts.labels import vector_length
from fastdg.data.layouts.listing import Listing, domains_by_folder
from fastdg.data.layouts.parts import part_in
from fastdg.data.layouts.rows import add_rows
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.walk import is_image

DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error)
ROWS_PER_FOLDER, ROWS_AT_ONCE = 1000, 256
COPIED = "rows.json"  # what is known of each row
PROBED = 100  # members of a shard
LARGEST_RECORD = 2**20  # bytes
LONGEST_CELL = 10_000  # characters, which is room for a flag for each of a few thousand classes
COPY = "the image"  # a shard's column of the copies' paths


class Packed(Table):
    """Its rows are in memory, by their numbers. A message calls each by its name in `titles`, if there are any."""

    def __init__(self, survey: Survey, path: Path, names: Row, rows: list[Row], chosen: Mapping[str, str]) -> None:
        super().__init__(survey, path, names, rows[:SAMPLED_ROWS], chosen)
        self.numbered = dict(enumerate(rows))
        self.titles: list[str] = []
        self.find_class_columns()
        self.require_columns(path)

    def rows(self) -> Iterable[tuple[int, Row]]:
        return self.numbered.items()

    def where(self, number: int) -> str:
        return f"{self.path}, sample {self.titles[number]}" if self.titles else f"{self.path}, row {number}"


def read_packed(survey: Survey, layout: str, paths: list[Path]) -> Listing:
    """`layout` is "parquet" or "webdataset"."""
    listing = Listing(survey.root, layout, survey.config, containers=paths)
    with tracked("copying the images", len(paths), "files") as advance:
        for path, domain in domains_by_folder(survey.root, paths).items():
            try:
                table = _parquet_table(survey, path) if layout == "parquet" else _shard_table(survey, path, listing)
            except DAMAGE as error:
                why = first_line(error)
                raise UserError(f"cannot read {path} or copy its images to {cache_folder()}: {why}.") from None
            if table and table.numbered:
                is_copied = any(row[table.columns["path"]].startswith(str(cache_folder())) for _, row in table.rows())
                bases = [] if is_copied else [survey.root, path.parent]
                add_rows(listing, table, domain, part_in(path.relative_to(survey.root)), bases)
            advance(1)
    return listing


def _copied(layout: str, path: Path, column: str, copy: Callable[[Path], Iterable[Any]]) -> list[Any]:
    """What `copy` gave when it filled a folder from this version of the file."""
    status = path.stat()
    home = cache_folder() / layout / hashlib.sha256(os.fsencode(f"{path.resolve()} {column}")).hexdigest()[:16]

    def fill(folder: Path) -> None:
        for earlier in home.iterdir():  # the copies of other versions of the file
            if earlier.is_dir() and earlier != folder:
                shutil.rmtree(earlier, ignore_errors=True)
        (folder / COPIED).write_text(json.dumps(list(copy(folder))))

    return list(json.loads((cached_folder(home / f"{status.st_size}-{status.st_mtime_ns}", fill) / COPIED).read_text()))


def _place_for(folder: Path, row: int, name: str) -> Path:
    """The original name comes first, so that the images sort as they did. Without its folders, it cannot lead out."""
    original = name.rpartition("/")[2].replace("\0", "")[:60]
    if sys.platform == "win32":
        original = re.sub(r'[\\:*?"<>|\0-\x1f]', "_", original)
    copy = folder / str(row // ROWS_PER_FOLDER) / f"{original}#{row:09}"
    copy.parent.mkdir(exist_ok=True)
    return copy


def holds_images(parquet: Path, chosen: Mapping[str, str]) -> bool:
    """Whether the file has image and label columns. An unreadable one counts, so that its error gets reported."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return {"path", "label"} <= set(find_columns(pq.read_schema(parquet).names, chosen))
    except (OSError, pa.ArrowException):
        return True


def _parquet_table(survey: Survey, path: Path) -> Packed | None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            return _parquet_rows(survey, path, file) if file.metadata.num_rows else None
    except pa.ArrowException as error:
        raise OSError(error) from None


def _parquet_rows(survey: Survey, path: Path, file: Any) -> Packed:
    import pyarrow as pa

    schema = file.schema_arrow
    embedded = {"path": "image"} if "image" in schema.names else {}  # before a column of the files' original names
    chosen = embedded | survey.chosen
    roles = {at: role for role, at in find_columns(schema.names, chosen).items()}
    described = parse_json((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    columns = [[""] * file.metadata.num_rows] * len(schema)
    for at, field in enumerate(schema):
        is_plain = pa.types.is_primitive(field.type) or "string" in str(field.type).partition("<")[0]
        if roles.get(at) != "path" and (at in roles or is_plain):
            values = file.read([field.name]).column(0).to_pylist()
            columns[at] = _parquet_cells(values, described.get(field.name, {}), roles.get(at, ""), path)
    rows = list(map(list, zip(*columns, strict=True)))
    table = Packed(survey, path, schema.names, rows, chosen)
    column = schema.names[at := table.columns["path"]]
    for row, image in zip(rows, _copied("parquet", path, column, partial(_copy_column, file, column)), strict=True):
        row[at] = image
    return table


def _parquet_cells(values: list[Any], described: Any, role: str, path: Path) -> list[str]:
    """Hugging Face gives a column of classes their `names`, and describes a list of them as a `feature`."""
    feature = described[0] if isinstance(described, list) else described.get("feature", described)
    known = feature.get("names") if isinstance(feature, dict) else None

    def named(value: Any, row: int) -> Any:
        if isinstance(value, list):
            return [named(each, row) for each in value]
        is_number = known and isinstance(value, int | float)
        if known and is_number and value in range(len(known)):
            return known[int(value)]
        if role in ("label", "domain", "split") and (is_number or value is None or value != value):  # NaN
            raise UserError(f"{path}, row {row}: the {role} is {value!r}, which names none. Leave such rows out.")
        return value

    if known and isinstance(values[0], list) and vector_length(Counter(map(str, values))):
        return [as_cell(dict(zip(known, own, strict=True)) if len(own) == len(known) else own) for own in values]
    values = [named(value, row) for row, value in enumerate(values)]
    return [str(value) if isinstance(value, bool) else as_cell(value) for value in values]


def _copy_column(file: Any, column: str, folder: Path) -> Iterator[str]:
    with tracked("copying a parquet file's images", file.metadata.num_rows, "files") as advance:
        batches = file.iter_batches(ROWS_AT_ONCE, columns=[column])
        for row, cell in enumerate(cell for batch in batches for cell in batch.column(0).to_pylist()):
            if not isinstance(cell, dict):
                cell = {"path": cell} if isinstance(cell, str) else {"bytes": cell}
            name = (cell.get("path") or "").replace("\\", "/")
            if cell.get("bytes") is None and name:
                yield name  # a file beside the table
            else:
                copy = _place_for(folder, row, name)
                copy.write_bytes(cell.get("bytes") or b"")
                yield str(copy)
            advance(1)


def is_shard(path: Path) -> bool:
    """An archive of folders is none: its images have no other file beside them. A damaged one is explained later."""
    try:
        with tarfile.open(path, "r|*") as tar:
            names = [member.name for member in islice(tar, PROBED) if member.isfile()]
    except DAMAGE:
        return True
    images, others = ({_key(name) for name in names if is_image(name) == side} for side in (True, False))
    return bool(images & others) or any(name.endswith(".cls") for name in names)


def _shard_table(survey: Survey, path: Path, listing: Listing) -> Packed | None:
    """In a shard, `007.jpg` is followed by `007.cls` or `007.json`, which has its label."""
    if not (samples := _copied("webdataset", path, "", partial(_copy_samples, path))):
        return None
    ending, chosen = survey.chosen.get("path", ""), survey.chosen | {"path": COPY}
    names = list(dict.fromkeys(name for sample in samples for name in sample["cells"]))
    if "cls" in names and "label" not in (*find_columns(names, chosen), *chosen):
        chosen["label"] = "cls"
    rows = [[*(sample["cells"].get(name, "") for name in names), ""] for sample in samples]
    table = Packed(survey, path, [*names, COPY], rows, chosen)
    table.titles, label = [sample["key"] for sample in samples], table.columns["label"]
    for number, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        images = [copy for own, copy in sample["images"].items() if ending in ("", own)]
        if sample["images"] and len(images) != 1:
            cure = "Choose one by its ending, as in data.columns.path=jpg"
            raise UserError(f"{table.where(number)}: it has {len(images)} images, and must have one. {cure}.")
        if images and survey.config.multilabel and not (table.one_hot or names[label] in sample["cells"]):
            raise UserError(f"{table.where(number)}: it has no labels, not even an empty list. Leave such samples out.")
        row[-1] = "".join(images)
    sizes = Counter(row[label] for row in rows)
    for name, count in Counter(row[label] for row in rows if row[label] and not row[-1]).items():
        if 2 * count > sizes[name]:
            listing.doubt_class(name, f"the shards' samples of '{name}' hold no image that fastdg reads")
    table.numbered = {number: row for number, row in table.rows() if row[-1]}
    return table


def _copy_samples(path: Path, folder: Path) -> Iterator[dict[str, Any]]:
    """Each has its `key`, its `images` by ending, and its `cells` by column."""
    samples: dict[str, dict[str, Any]] = defaultdict(lambda: {"images": {}, "cells": {}})
    with tarfile.open(path, "r|*") as tar:
        for number, member in enumerate(tar):
            key = _key(member.name)
            is_hidden = member.name.rpartition("/")[2].startswith(".")
            if not member.isfile() or is_hidden or not (content := tar.extractfile(member)):
                continue
            ending = member.name[len(key) + 1 :]
            if is_image(member.name):
                if ending in samples[key]["images"]:
                    raise UserError(f"{path} holds {member.name} twice. Give each sample a name of its own.")
                (copy := _place_for(folder, number, member.name)).write_bytes(content.read())
                samples[key]["images"][ending] = str(copy)
            elif member.size <= LARGEST_RECORD:
                samples[key]["cells"] |= _shard_cells(ending, content.read(), f"{path}: {member.name}")
    return ({"key": key, **sample} for key, sample in samples.items())


def _shard_cells(ending: str, content: bytes, source: str) -> dict[str, str]:
    """The fields of a JSON object are columns. Any other text is one column, which its ending names."""
    if ending != "json":
        return {} if b"\0" in content else {ending: content.decode("utf-8-sig", "replace").strip()[:LONGEST_CELL]}
    try:
        record = parse_json(content)
    except ValueError as error:
        raise UserError(f"{source} is not JSON: {error}.") from None
    fields = record if isinstance(record, dict) else {ending: record}
    return {name: as_cell(value).strip()[:LONGEST_CELL] for name, value in fields.items()}


def _key(name: str) -> str:
    """What a sample's members have in common: the path up to the first dot of the name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]
