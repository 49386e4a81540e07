"""Up to the second release, some baselines were not the algorithms of DomainBed whose names they had.

A run of one of those keeps its result under another name, and is not continued. A run that the corrections would not
have changed is a run of today's method.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from fastdg.common.errors import UserError
from fastdg.config.schema import WILDS_LAYOUTS
from fastdg.run.formats import MODEL_FILE
from fastdg.run.upgrade import Stored

if TYPE_CHECKING:
    from fastdg.run.reading import Run

COMMIT = "5aa434d"
OUTDATED = f"as of {COMMIT}"  # in the name of a row
SINCE_THEN = "coral.follows"  # a key that came with the corrections
HEAD, STUDENT = "label/model/head.weight", "label/model/"

Shapes = dict[str, list[int]]


def has_corrected_method(stored: Stored, run: "Run") -> bool:
    """`stored` are its keys as it wrote them. A run with neither a model nor a checkpoint starts afresh anyway."""
    if SINCE_THEN in stored or not (was_other := WAS_OTHER.get(stored.get("objective.name", ""))):
        return False
    shapes = _shapes(run)
    return bool(shapes or run.is_finished) and was_other(run, shapes)


def _shapes(run: "Run") -> Shapes:
    """Of the classifier's tensors. A checkpoint leaves out those that are frozen."""
    for path in [*sorted(run.path.glob("checkpoints/step-*.safetensors")), run.path / MODEL_FILE]:
        with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
            names = [name for name in file.keys() if path.name == MODEL_FILE or name.startswith(STUDENT)]  # noqa: SIM118
            return {name: file.get_slice(name).get_shape() for name in names}
    return {}


def _is_wilds(run: "Run") -> bool:
    return run.keys["data.layout"] in WILDS_LAYOUTS


def _has_live_norms(run: "Run", shapes: Shapes) -> bool:
    may_have = not run.keys["model.freeze_bn"] and run.keys["model.tune"].startswith(("all", "last"))
    return may_have and (not shapes or any(name.endswith("running_mean") for name in shapes))


def _domains_in_step(run: "Run") -> int | None:
    if run.keys["data.sampling"] == "images":
        return 1
    with suppress(UserError):
        sources = run.result.sources if run.is_finished else run.card.domains_seen
        return run.keys["data.domains_per_step"] or len(sources) or None
    return None


def _muted_other_numbers(run: "Run", shapes: Shapes) -> bool:
    """RSC rounded its shares, where DomainBed takes percentiles."""
    heads = [shape for name, shape in shapes.items() if name == HEAD or name in ("fc.weight", "head.weight")]
    if not (heads and (domains := _domains_in_step(run))):
        return True
    sizes = {"rsc.feature_drop": heads[0][1], "rsc.batch_drop": domains * run.keys["data.batch_per_domain"]}
    return any(round(run.keys[key] * n) != 1 + math.floor(run.keys[key] * (n - 1) + 1e-9) for key, n in sizes.items())


WAS_OTHER: dict[str, Callable[["Run", Shapes], bool]] = {
    **dict.fromkeys(["dann", "cdann", "sagnet"], lambda run, shapes: True),
    **dict.fromkeys(["coral", "mldg"], lambda run, shapes: _has_live_norms(run, shapes) and not _is_wilds(run)),
    "groupdro": lambda run, shapes: not _is_wilds(run),
    "mmd": _has_live_norms,
    "mixup": lambda run, shapes: _has_live_norms(run, shapes) and _domains_in_step(run) != 1,
    "rsc": _muted_other_numbers,
}
