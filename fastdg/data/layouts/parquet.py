"""Hugging Face's parquet files. A row cannot be read alone, so the images are copied once into the cache folder."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastdg.common.errors import UserError, first_line
from fastdg.common.paths import cache_folder
from fastdg.common.text import parse_json
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.label_sets import joined, split_label
from fastdg.data.layouts.columns import check_columns, find_columns, whole_number
from fastdg.data.layouts.copies import copied, place_for
from fastdg.data.layouts.listing import Listing, domains_by_folder
from fastdg.data.layouts.parts import part_in

ROWS_AT_ONCE = 256


def holds_images(path: Path, chosen: Mapping[str, str]) -> bool:
    """Whether the file has image and label columns. An unreadable one counts, so that its error gets reported."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return {"path", "label"} <= set(find_columns(pq.read_schema(path).names, chosen))
    except (OSError, pa.ArrowException):
        return True


def read_parquet(root: Path, paths: list[Path], config: DataConfig) -> Listing:
    import pyarrow as pa
    import pyarrow.parquet as pq

    listing = Listing(root, "parquet", containers=paths)
    for path, domain in domains_by_folder(root, paths).items():
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                if file.metadata.num_rows:
                    _add_rows(listing, path, file, config, domain)
        except (OSError, pa.ArrowException) as error:
            why = first_line(error)
            raise UserError(f"cannot read {path} or copy its images to {cache_folder()}: {why}.") from None
    return listing


def _add_rows(listing: Listing, path: Path, file: Any, config: DataConfig, domain_folder: str) -> None:
    chosen = config.columns or {}
    header = file.schema_arrow.names
    embedded = {"path": "image"} if "image" in header else {}  # before a column of the files' original names
    columns = find_columns(header, embedded | dict(chosen))
    check_columns(header, columns, chosen, str(path))
    metadata = parse_json((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    described = metadata.get("info", {}).get("features", {})

    def names(role: str, otherwise: str) -> list[str]:
        if role not in columns:
            return [otherwise] * int(file.metadata.num_rows)
        column = header[columns[role]]
        known = described.get(column, {}).get("names")
        values = file.read([column]).column(0).to_pylist()
        texts = ["" if value is None or value != value else whole_number(str(value)) for value in values]  # NaN
        if known and not isinstance(values[0], str):
            by_number = {str(number): name for number, name in enumerate(known)}
            found = [by_number.get(text) for text in texts]
        else:
            found = [text or None for text in texts]
        if None in found and role != "group":
            row = found.index(None)
            value = values[row]
            raise UserError(f"{path}, row {row}: the {role} is {value!r}, which names none. Leave such rows out.")
        return [name or "" for name in found]

    own_part, column = part_in(path.relative_to(listing.root)), header[columns["path"]]
    label_column = header[columns["label"]]
    if config.multilabel:
        values = file.read([label_column]).column(0).to_pylist()
        labels = [_label_set(value, described.get(label_column, {}), config, path) for value in values]
    elif str(file.schema_arrow.field(label_column).type).startswith(("list", "large_list")):
        raise UserError(f"{path}: the column '{label_column}' holds lists of labels. Set data.multilabel=true.")
    else:
        labels = names("label", "")
    cells = names("domain", domain_folder), labels, names("split", ""), names("group", "")
    images = copied("parquet", path, column, partial(_copy, path, file, column))
    for domain, label, split, group, image in zip(*cells, images, strict=True):
        if (part := listing.part_named(split, config.parts, str(path))) is not None:
            listing.paths[domain, label, part or own_part].append(image)
            if group:
                listing.group_of[image] = group


def _label_set(value: Any, described: Any, config: DataConfig, path: Path) -> str:
    """Hugging Face describes a list of classes as a `feature` that has their `names`."""
    if value is None:
        raise UserError(f"{path}: a row has no labels, not even an empty list. Leave such rows out.")
    feature = described[0] if isinstance(described, list) else described.get("feature", described)
    known = feature.get("names")
    values: Any = split_label(value, config.separator) if isinstance(value, str) else value
    names = []
    for each in values if isinstance(values, list) else [values]:
        is_number = known and isinstance(each, int)
        if each is None or (is_number and not 0 <= each < len(known)):
            raise UserError(f"{path}: the label {each!r} names no class. Leave such rows out.")
        names.append(known[each] if is_number else whole_number(str(each)))
    return joined(names)


def _copy(path: Path, file: Any, column: str, folder: Path) -> Iterator[str]:
    with tracked(f"copying the images of {path.name}", file.metadata.num_rows, "files") as advance:
        batches = file.iter_batches(ROWS_AT_ONCE, columns=[column])
        for row, cell in enumerate(cell for batch in batches for cell in batch.column(0).to_pylist()):
            if not isinstance(cell, dict):
                cell = {"path": cell} if isinstance(cell, str) else {"bytes": cell}
            name = (cell.get("path") or "").replace("\\", "/")
            if cell.get("bytes") is None and name:
                yield name  # a file beside the table
            else:
                copy = place_for(folder, row, name)
                copy.write_bytes(cell.get("bytes") or b"")
                yield str(copy)
            advance(1)
