"""Hugging Face's parquet files. A row cannot be read alone, so the images are copied once into the cache folder."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastdg.common.errors import UserError, first_line
from fastdg.common.paths import cache_folder
from fastdg.common.text import parse_json
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.columns import find_columns
from fastdg.data.layouts.copies import copied, place_for
from fastdg.data.layouts.flags import vector_length
from fastdg.data.layouts.listing import Listing, domains_by_folder
from fastdg.data.layouts.locating import locator
from fastdg.data.layouts.parts import part_in
from fastdg.data.layouts.rows import Rows, add_rows
from fastdg.data.layouts.survey import Survey
from fastdg.data.layouts.table_header import as_cell, packed_table

ROWS_AT_ONCE = 256


def holds_images(path: Path, chosen: Mapping[str, str]) -> bool:
    """Whether the file has image and label columns. An unreadable one counts, so that its error gets reported."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return {"path", "label"} <= set(find_columns(pq.read_schema(path).names, chosen))
    except (OSError, pa.ArrowException):
        return True


def read_parquet(survey: Survey, paths: list[Path], config: DataConfig) -> Listing:
    import pyarrow as pa
    import pyarrow.parquet as pq

    root = survey.root
    listing = Listing(root, "parquet", containers=paths)
    for path, domain in domains_by_folder(root, paths).items():
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                if file.metadata.num_rows:
                    add_rows(
                        listing, _rows_of(survey, path, file, config), config, domain, part_in(path.relative_to(root))
                    )
        except (OSError, pa.ArrowException) as error:
            why = first_line(error)
            raise UserError(f"cannot read {path} or copy its images to {cache_folder()}: {why}.") from None
    return listing


def _rows_of(survey: Survey, path: Path, file: Any, config: DataConfig) -> Rows:
    import pyarrow as pa

    schema = file.schema_arrow
    embedded = {"path": "image"} if "image" in schema.names else {}  # before a column of the files' original names
    chosen = embedded | (config.columns or {})
    roles = {at: role for role, at in find_columns(schema.names, chosen).items()}
    described = parse_json((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    columns = []
    for at, field in enumerate(schema):
        is_plain = pa.types.is_primitive(field.type) or "string" in str(field.type).partition("<")[0]
        if roles.get(at) != "path" and (at in roles or is_plain):
            values = file.read([field.name]).column(0).to_pylist()
            columns.append(_cells(values, described.get(field.name, {}), roles.get(at, ""), path))
        else:
            columns.append([""] * file.metadata.num_rows)
    rows = list(map(list, zip(*columns, strict=True)))
    table = packed_table(path, schema.names, rows, chosen, config.multilabel)
    column = schema.names[table.columns["path"]]
    for row, image in zip(rows, copied("parquet", path, column, partial(_copy, path, file, column)), strict=True):
        row[table.columns["path"]] = image
    is_copied = any(row[table.columns["path"]].startswith(str(cache_folder())) for row in rows)
    locate = None if is_copied else partial(locator, survey, path, [survey.root, path.parent], column=column)
    return Rows(table, lambda: enumerate(rows), lambda row: f"{path}, row {row}", locate)


def _cells(values: list[Any], described: Any, role: str, path: Path) -> list[str]:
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
