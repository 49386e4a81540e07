"""A folder for a model that was made from a trained one, without training. The original stays as it is."""

from pathlib import Path
from typing import Any

from fastdg.common.atomic import write_atomically
from fastdg.common.errors import UserError
from fastdg.evaluation.calibration import Calibration
from fastdg.models.classifier import Classifier
from fastdg.results.images import FINGERPRINTS
from fastdg.results.lineage import domains_seen
from fastdg.results.model_file import (
    model_path,
    serialize_model,
    stored_live_bn,
    stored_origin,
    stored_precision,
    stored_step,
    training_settings,
)
from fastdg.results.run_folder import RunFolder


def refuse_taken(out: Path) -> None:
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{out} holds something that would be overwritten or mixed up. Choose another --out.")
    except OSError as error:
        raise UserError(f"cannot use --out {out}: {error.strerror}.") from None


def carried_origin(run: Path) -> dict[str, Any]:
    """An older model leaves some of this to its folder, which the new one will not be in."""
    keys, trained_on = training_settings(run)
    origin: dict[str, Any] = {
        "keys": {key: own for key, own in keys.items() if key.startswith("data.") or key == "seed"}
    }
    origin |= {name: trained_on[name] for name in (*FINGERPRINTS, "retrained") if name in trained_on}
    origin |= stored_origin(run) | {"precision": stored_precision(run), "live_bn": stored_live_bn(run)}
    return origin | {"domains_seen": domains_seen(str(run))}


def save_derived(
    model: Classifier, run: Path, out: Path, origin: dict[str, Any], calibration: Calibration | None = None
) -> None:
    folder = RunFolder(out)
    if (skipped := RunFolder(model_path(run).parent).skipped).exists():  # it is needed to find the split again
        write_atomically(folder.skipped, skipped.read_bytes())
    write_atomically(folder.model, serialize_model(model, stored_step(run), model.pixels, origin, calibration))
