"""Where a table's rows began from different settings, as when a config has tuned ones for some methods only."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fastdg.common.errors import listed
from fastdg.config.presets import METHOD_PARTS
from fastdg.config.schema import SMALL_BACKBONES
from fastdg.config.spelling import spelled
from fastdg.report.domainbed.rows import THEIR_KEYS, TheirRow, as_our_keys
from fastdg.report.study import Row, Study

SECTIONS = ("data", "augment", "model", "train", "optim")  # the others belong to some methods only
NO_DEFAULTS = {*METHOD_PARTS, "augment.space", "augment.num_ops", "augment.magnitude", "augment.exclude"}
NO_DEFAULTS |= {"data.sources", "train.variant"}

ByTarget = dict[str, set[str]]


def unlike_defaults(study: Study, told: list[str]) -> str:
    """Only runs with the same target are compared, and of a search only trial 0. Other sentences have `told` keys."""
    values: dict[str, dict[Row, ByTarget]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    for row in study.rows:
        for target, keys in _undrawn(row):
            for key, value in keys.items():
                values[key][row][target].add(spelled(key, value))
    clauses = []
    for key, by_row in values.items():
        is_shown = all({key, THEIR_KEYS.get(key)} & row.split_by.keys() for row in by_row)
        if key.partition(".")[0] in SECTIONS and key not in (*NO_DEFAULTS, *told) and not is_shown:
            clauses += _clause(key, by_row, len(study.rows))
    return f"the rows had different defaults, and not only different methods. {' '.join(clauses)}" if clauses else ""


def _undrawn(row: Row) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(row, TheirRow):
        for target, runs in row.by_target.items():
            yield from ((target, as_our_keys(run)) for run in runs if not run.trial)
        return
    for run in row.runs:
        if not row.draws_of(run):
            idle = {"model.freeze_bn"} if run.keys["model.name"] in SMALL_BACKBONES else set()
            keys = {key: run.keys[key] for key in run.setting_keys if key not in idle}
            yield from ((target, keys) for target in run.columns)


def _clause(key: str, by_row: dict[Row, ByTarget], rows: int) -> list[str]:
    # DomainBed calls its 5,000 steps 5,001, since it evaluates after a step 0.
    same = {"5001": "5000"} if key == "train.steps" else {}
    seen = defaultdict(set)
    for by_target in by_row.values():
        for target, own in by_target.items():
            seen[target].add(frozenset(same.get(value, value) for value in own))
    if all(len(each) == 1 for each in seen.values()):
        return []
    names = defaultdict(list)
    for row, by_target in by_row.items():
        cells = [" or ".join(sorted(own)) for _, own in sorted(by_target.items())]
        names[cells[0] if len(set(cells)) == 1 else f"{', '.join(cells)} by target"].append(row.name)
    words = {value: listed(own, " and " if "," in "".join(own) else ", ") for value, own in names.items()}
    usual = max(names, key=lambda value: len(names[value]))
    if len(by_row) == rows and len(names[usual]) > 1:
        del words[usual]
        words[usual] = "the other rows"
    parts = [f"{value} for {own}" for value, own in words.items()]
    return [f"{key} is {'; '.join(parts)}."]
