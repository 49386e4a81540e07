"""Models that `fastdg adapt` wrote. They have seen their targets, so they get tables of their own."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from fastdg.common.errors import UserError, check_format
from fastdg.common.text import parse_json
from fastdg.config.spelling import named
from fastdg.report.tables import AVERAGE, SeedScores, Table, TableRow, with_average
from fastdg.run import Run, upgrade
from fastdg.run.differences import ROW_KEYS
from fastdg.run.formats import ADAPTATION, ADAPTATION_FORMAT, POOLED_FIGURES
from fastdg.run.upgrade.corrections import OUTDATED

log = logging.getLogger(__name__)

MEASURE = "adapted to images of a new domain, which is not generalization"
NOTE = "Percent. These models may have seen the target's images, so they do not compare with those of other tables."

Cells = dict[tuple[str, int], float]  # by target and seed


class Adapted(NamedTuple):
    folder: Path
    table: tuple[str, str]  # the data set and the figure
    trained_by: str
    keys: dict[str, Any]  # of the original run
    adapted_by: str
    cell: tuple[str, int]
    before: float
    after: float


def adapted_tables(root: Path, against: str | None) -> list[Table]:
    """One for each data set."""
    by_table = defaultdict(list)
    for path in sorted(root.rglob(ADAPTATION)):
        if model := _read(path):
            by_table[model.table].append(model)
    return [_table(*table, _rows(models, root), against) for table, models in by_table.items()]


def _read(path: Path) -> Adapted | None:
    try:
        record = parse_json(path.read_bytes())
        check_format(path, record["format"], ADAPTATION_FORMAT)
        if record["on_target"]:
            own = upgrade.adapted_on_target(record["on_target"])
            table, cell = (str(own["data"]), str(own["figure"])), (str(own["target"]), int(own["seed"]))
            figures = 100 * float(own["before"]), 100 * float(own["after"])
            is_outdated = "from" in record and Run(record["from"]).is_outdated
            method = ", ".join([own["method"], *[OUTDATED] * is_outdated])
            return Adapted(path.parent, table, method, dict(own["keys"]), record["method"], cell, *figures)
        log.warning("%s is an adapted model with no labelled target, so no table has it", path.parent)
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        log.warning("%s is damaged, so no table has it", path)
    return None


def _rows(models: list[Adapted], root: Path) -> dict[str, Cells]:
    varied = [key for key in ROW_KEYS if len({repr(model.keys[key]) for model in models}) > 1]
    rows: dict[str, Cells] = defaultdict(dict)
    for model in models:
        parts = [text for key in varied for text in named(key, model.keys[key])]
        name, cell = ", ".join([model.trained_by, *parts]), model.cell
        is_other_run = rows[f"{name}, as trained"].get(cell, model.before) != model.before
        if is_other_run or cell in rows[f"{name}, with {model.adapted_by}"]:
            name += f" ({model.folder.relative_to(root)})"  # other settings of the same methods
        rows[f"{name}, as trained"][cell] = model.before
        rows[f"{name}, with {model.adapted_by}"][cell] = model.after
    return {name: cells for name, cells in rows.items() if cells}


def _table(data: str, figure: str, rows: dict[str, Cells], against: str | None) -> Table:
    targets = sorted({target for cells in rows.values() for target, _ in cells})

    def scores(cells: Cells) -> list[SeedScores]:
        seeds = {seed for _, seed in cells}
        by_target = [{seed: value for (own, seed), value in cells.items() if own == target} for target in targets]
        return with_average([SeedScores(own, len(seeds)) for own in by_target])

    baseline, caveats = scores(rows[against]) if against in rows else None, [[NOTE]] * (len(targets) + 1)
    shown = [TableRow(name, scores(own), caveats, None if name == against else baseline) for name, own in rows.items()]
    measure = f"{POOLED_FIGURES[figure]}, {MEASURE}" if figure in POOLED_FIGURES else MEASURE
    return Table(data, measure, [*targets, AVERAGE], shown, warnings=[NOTE], against=against)
