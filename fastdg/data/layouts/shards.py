"""WebDataset's shards: tar files in which `007.jpg` is followed by `007.cls` or `007.json`, which has its label."""

import shutil
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fastdg.common.errors import UserError, first_line
from fastdg.common.paths import cache_folder
from fastdg.common.text import parse_json
from fastdg.common.tracking import tracked
from fastdg.config.schema import DataConfig
from fastdg.data.layouts.columns import find_columns
from fastdg.data.layouts.copies import copied, place_for
from fastdg.data.layouts.listing import Listing, domains_by_folder
from fastdg.data.layouts.parts import part_in
from fastdg.data.layouts.rows import Rows, add_rows
from fastdg.data.layouts.survey import is_image
from fastdg.data.layouts.table_header import as_cell, packed_table

SHARDS = (".tar", ".tar.gz", ".tgz")
DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error)
PROBED = 100  # members
LARGEST_RECORD = 2**20  # bytes
LONGEST_CELL = 10_000  # characters, which is room for a flag for each of a few thousand classes
COPY = "the image"  # the column of the copies' paths

Sample = dict[str, Any]  # its `key`, its `images` by ending, and its `cells` by column


def is_shard(path: Path) -> bool:
    """An archive of folders is none: its images have no other file beside them. A damaged one is explained later."""
    try:
        with tarfile.open(path, "r|*") as tar:
            names = [member.name for member in islice(tar, PROBED) if member.isfile()]
    except DAMAGE:
        return True
    images, others = ({_key(name) for name in names if is_image(name) == side} for side in (True, False))
    return bool(images & others) or any(name.endswith(".cls") for name in names)


def read_shards(root: Path, paths: list[Path], config: DataConfig) -> Listing:
    listing = Listing(root, "webdataset", containers=paths)
    with tracked("copying the shards' images", len(paths), "files") as advance:
        for path, domain in domains_by_folder(root, paths).items():
            try:
                samples = copied("webdataset", path, "", partial(_copy, path))
            except DAMAGE as error:
                why = first_line(error)
                raise UserError(f"cannot read {path} or copy its images to {cache_folder()}: {why}.") from None
            rows = _rows_of(listing, path, samples, config) if samples else None
            if rows and any(rows.each()):
                add_rows(listing, rows, config, domain, part_in(path.relative_to(root)))
            advance(1)
    return listing


def _rows_of(listing: Listing, path: Path, samples: list[Sample], config: DataConfig) -> Rows:
    chosen = dict(config.columns or {})
    ending, chosen["path"] = chosen.get("path", ""), COPY
    names = list(dict.fromkeys(name for sample in samples for name in sample["cells"]))
    if "cls" in names and "label" not in (*find_columns(names, chosen), *chosen):
        chosen["label"] = "cls"
    rows = [[*(sample["cells"].get(name, "") for name in names), ""] for sample in samples]
    table = packed_table(path, [*names, COPY], rows, chosen, config.multilabel)

    def where(number: int) -> str:
        return f"{path}, sample {samples[number]['key']}"

    label = table.columns["label"]
    for number, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        images = [copy for own, copy in sample["images"].items() if ending in ("", own)]
        if sample["images"] and len(images) != 1:
            cure = "Choose one by its ending, as in data.columns.path=jpg"
            raise UserError(f"{where(number)}: it has {len(images)} images, and must have one. {cure}.")
        if images and config.multilabel and not (table.one_hot or names[label] in sample["cells"]):
            raise UserError(f"{where(number)}: it has no labels, not even an empty list. Leave such samples out.")
        row[-1] = "".join(images)
    sizes = Counter(row[label] for row in rows)
    for name, count in Counter(row[label] for row in rows if row[label] and not row[-1]).items():
        if 2 * count > sizes[name]:
            listing.doubt_class(name, f"the shards' samples of '{name}' hold no image that fastdg reads", config.rename)
    return Rows(table, lambda: ((number, row) for number, row in enumerate(rows) if row[-1]), where)


def _copy(path: Path, folder: Path) -> Iterator[Sample]:
    """A member's own name is never written to, so none can lead out of the folder."""
    samples: dict[str, Sample] = defaultdict(lambda: {"images": {}, "cells": {}})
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
                copy = place_for(folder, number, member.name)
                with copy.open("wb") as file:
                    shutil.copyfileobj(content, file)
                samples[key]["images"][ending] = str(copy)
            elif member.size <= LARGEST_RECORD:
                samples[key]["cells"] |= _cells(ending, content.read(), f"{path}: {member.name}")
    return ({"key": key, **sample} for key, sample in samples.items())


def _cells(ending: str, content: bytes, source: str) -> dict[str, str]:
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
