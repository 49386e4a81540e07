"""Models that `fastdg adapt` wrote. They have seen their targets, so they get tables of their own."""

import logging
from collections import defaultdict
from pathlib import Path

from fastdg.common.errors import UserError
from fastdg.common.text import parse_json
from fastdg.report.tables import SeedScores, Table, TableRow
from fastdg.results.formats import ADAPTATION, ADAPTATION_FORMAT, check_format

log = logging.getLogger(__name__)

MEASURE = "adapted to unlabelled images, which is not generalization"
NOTE = "Percent. These models may have seen the target's images, so they do not compare with those of other tables."

Cells = dict[tuple[str, int], float]  # by target and seed


def adapted_tables(root: Path) -> list[Table]:
    """One for each data set."""
    found: dict[str, dict[str, Cells]] = defaultdict(lambda: defaultdict(dict))  # by data set and row
    for path in sorted(root.rglob(ADAPTATION)):
        try:
            record = parse_json(path.read_bytes())
            check_format(path, record["format"], ADAPTATION_FORMAT)
            if not (own := record["on_target"]):
                log.warning("%s is an adapted model with no labelled target, so no table has it", path.parent)
                continue
            rows, cell = found[str(own["data"])], (str(own["target"]), int(own["seed"]))
            before, after, name = 100 * float(own["before"]), 100 * float(own["after"]), str(own["method"])
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            log.warning("%s is damaged, so no table has it", path)
            continue
        if rows[f"{name}, as trained"].get(cell, before) != before or cell in rows[f"{name}, with {record['method']}"]:
            name += f" ({path.parent.relative_to(root)})"  # other settings of the same methods
        rows[f"{name}, as trained"][cell], rows[f"{name}, with {record['method']}"][cell] = before, after
    return [
        _table(data, {name: cells for name, cells in rows.items() if cells}) for data, rows in found.items() if rows
    ]


def _table(data: str, rows: dict[str, Cells]) -> Table:
    targets = sorted({target for cells in rows.values() for target, _ in cells})

    def row(name: str, cells: Cells) -> TableRow:
        seeds = {seed for _, seed in cells}
        by_target = [{seed: value for (own, seed), value in cells.items() if own == target} for target in targets]
        return TableRow(name, [SeedScores(own, len(seeds)) for own in by_target], caveats=[[NOTE] for _ in targets])

    return Table(data, MEASURE, targets, [row(name, cells) for name, cells in rows.items()], warnings=[NOTE])
