"""What training would see of a data set, and what is wrong with it."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from fastdg.common.errors import UserError
from fastdg.config.schema import DataConfig
from fastdg.data import caveats
from fastdg.data.benchmarks import differences, recognise
from fastdg.data.copies import copy_sets
from fastdg.data.images import is_cut_before_its_end_marker
from fastdg.data.index import Index, Ints
from fastdg.data.index.headers import Encoding
from fastdg.data.index.vetting import missing_classes, refuse_doubts, refuse_unfit, truncated, warn_of_pixels
from fastdg.data.index.workers import for_each_file
from fastdg.data.layouts.parts import SplitPart
from fastdg.data.pixels import misreading, range_for
from fastdg.data.split import Split, source_domains, split_index
from fastdg.data.wilds import WILDS
from fastdg.data.wilds_split import rows_by_set


def check(index: Index, config: DataConfig, seed: int = 0) -> dict[str, Any]:
    """As `fastdg data check --json` prints it."""
    counts, classes = index.counts(), index.classes_of()
    refusal = None
    try:
        refuse_unfit(index, config)
        refuse_doubts(index, config)
        sources = index.rows_of(source_domains(index, config))
        index = replace(index, pixel_range=index.pixel_range or range_for(index, sources))
        if why := misreading(index, bool(config.pixel_range)):
            raise UserError(why)
        split = split_index(index, config, seed)
    except UserError as error:
        refusal = str(error)
        split = Split.of_every_image(index, classes, {name: number for number, name in enumerate(classes)})
    warn_of_pixels(index)
    found = caveats.of_data(index, split)
    if not refusal:
        found += caveats.of_skipped(index, index.skipped, split)
    caveats.warn_of(found)
    benchmark, wilds = None, {}
    if data := WILDS.get(index.layout):
        sets = {name: _sizes(index, rows) for name, rows in rows_by_set(index).items()}
        unlike = data.differences({name: own["images"] for name, own in sets.items()})
        benchmark = {"name": data.title, "differences": unlike, "note": ""}
        wilds = {"wilds": data.described() | {"sets": sets}}
    elif known := recognise(list(counts)):
        benchmark = {"name": known.title, "differences": differences(known, counts), "note": known.note}
    parts: dict[str, dict[str, int]] = {}
    for number, domain in enumerate(index.domains):
        for flag in SplitPart:
            if count := int(np.count_nonzero(index.part[index.domain == number] & flag.value)):
                parts.setdefault(domain, {})[str(flag.name).lower()] = count
    return {
        "format": 1,
        "root": str(index.root),
        "layout": index.layout,
        "pixel_range": index.pixel_range,
        "classes": classes,
        "domains": counts,
        "images": dict(index.readable()),
        "parts": parts,
        "missing_classes": missing_classes(index),
        "skipped": [{"path": file.path, "reason": file.reason} for file in index.skipped],
        "truncated": truncated(index),
        "ignored": index.ignored,
        "duplicates": [_describe(index, rows) for rows in _sets(index.headers["content"])],
        "near_copies": [_describe(index, rows) for rows in near_copies(index, config)],
        "benchmark": benchmark,
        "caveats": caveats.as_json(found),
        "refusal": refusal,
        **wilds,
    }


def near_copies(index: Index, config: DataConfig) -> list[list[int]]:
    """The sets that hold different files. A benchmark's are not looked for, unless data.copies asks."""
    is_benchmark = index.layout in WILDS or index.plain
    if (config.copies or (None if is_benchmark else "near")) != "near":
        return []
    found = _sets(copy_sets(index, np.arange(len(index.files)), "near"))
    return [rows for rows in found if len(set(index.headers["content"][rows].tolist())) > 1]


def _sets(numbers: Ints) -> list[list[int]]:
    """The rows that share each number, where there are several."""
    _, which, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    groups: dict[int, list[int]] = defaultdict(list)
    for row in np.flatnonzero(counts[which] > 1).tolist():
        groups[which[row]].append(row)
    return list(groups.values())


def after_decoding(index: Index) -> Index:
    """Without the files that fail past their headers, and with every JPEG that is cut short marked as that."""

    def is_cut(row: int) -> bool:
        index.picture(row)
        return is_cut_before_its_end_marker(index.path(row))

    cut, problems = for_each_file("decoding", np.arange(len(index.files)), 50, bool, is_cut)
    headers = index.headers.copy()
    headers["encoding"][cut] = Encoding.TRUNCATED
    return replace(index, headers=headers).without(problems)


def _sizes(index: Index, rows: Ints) -> dict[str, int]:
    domains, classes = (len(np.unique(column[rows])) for column in (index.domain, index.label))
    return {"images": len(rows), "domains": domains, "classes": classes}


def _describe(index: Index, rows: list[int]) -> dict[str, Any]:
    return {
        "paths": [index.files[row] for row in rows],
        "domains": sorted({index.domains[number] for number in index.domain[rows]}),
        "classes": sorted({index.classes[number] for number in index.label[rows]}),
    }
