"""Turns what earlier releases stored into today's form, as it is read. Nothing on disk is changed.

A field that is added to a stored format gets its value for older files here, so that no reader needs a default.
Two things cannot be had without the images, and have modules beside this one: `first_release` and `memory`.
"""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from fastdg.common.errors import UserError
from fastdg.config.checks import RETIRED, flatten
from fastdg.config.schema import Config
from fastdg.config.sizing import AUTO, AUTO_KEYS
from fastdg.run.formats import MODEL_FILE

if TYPE_CHECKING:
    from fastdg.run.reading import Run

Stored = Mapping[str, Any]
Fields = dict[str, Any]

DEFAULT_KEYS: Fields = flatten(asdict(Config()))

# What `auto` and `custom` gave these keys before they had data.copies.
ONCE_FIXED = {
    "augment.flip": 0.5,
    "augment.jitter": 0.3,
    "augment.gray": 0.1,
    "augment.exclude": None,
    "optim.backbone_lr_scale": 0.1,
    "data.copies": None,
}

LATER_RESULT_FIELDS: Fields = {
    "objective": "erm",
    "tune": "all",
    "init": None,
    "multilabel": False,
    "retrained": False,
    "selected_by": "accuracy",
    "probe_val_accuracy": None,
    "plain_probe": None,
    "averaged_steps": None,
    "temperature": None,
    "val_by_class": {},
    "target_by_class": {},
    "wider_by_operation": {},
    "layout": None,
    "images": {},
    "skipped_files": 0,
    "left_out": {},
    "official_split": [],
    "plugins": {},
    "content_fingerprint": None,
}


def keys(stored: Stored) -> Fields:
    """A key that the run's release lacked had its default's effect."""
    return DEFAULT_KEYS | {key: value for key, value in stored.items() if key not in RETIRED}


def standing_for_auto(stored: Stored) -> list[str]:
    """The keys that a command of that release could not leave to `auto`. Today's same command does, and must match."""
    once_fixed = ONCE_FIXED.items() if stored.get("data.copies") is None else ()
    return [key for key in AUTO_KEYS if key not in stored or (key, stored[key]) in once_fixed]


def planned_keys(stored: Stored, asked: Stored) -> Fields:
    """Those of an entry of sweep.json, as the sweep that now asks for `asked` would have planned them."""
    return keys(stored) | {key: AUTO for key in standing_for_auto(stored) if asked.get(key) == AUTO}


def row_name(stored: str) -> str:
    """A key's true and false were written with capitals."""
    return re.sub(r"(, \w+\.\w+=)(True|False)(?=,|$)", lambda found: found[1] + found[2].lower(), stored)


def adapted_on_target(stored: Stored) -> Fields:
    """The field `on_target` of adaptation.json."""
    return {**stored, "method": row_name(stored["method"]), "keys": keys(stored["keys"])}


def is_same_forecast(path: Path, found: Stored) -> bool:
    """Whether the file is this very forecast as format 1 had it, which was without a checksum."""
    chosen = next(own for own in found["recipes"] if own["name"] == found["chosen"])
    earlier = {name: own for name, own in found.items() if name != "level"} | {"format": 1, "range": chosen["range"]}
    with suppress(OSError, ValueError):
        return bool(json.loads(path.read_bytes()) == earlier)
    return False


def place(stored: Stored) -> Fields:
    """That of a line of skipped.jsonl. The first release knew neither groups nor a file's whole content."""
    return {"group": 0, "content": 0, **stored}


def result(stored: Stored, run: "Run") -> Fields:
    new = dict(stored)
    new |= {name: deepcopy(value) for name, value in LATER_RESULT_FIELDS.items() if name not in stored}
    new.setdefault("val_score", new["val_accuracy"])
    new.setdefault(
        "target_by_domain", {new["target"]: new["target_accuracy"]} if isinstance(new["target"], str) else {}
    )
    by_accuracy = new["selected_by"] == "accuracy" and math.isclose(new["val_score"], new["val_accuracy"])
    new.setdefault("start_score", new["probe_val_accuracy"] if by_accuracy else None)
    for name, key in (("model", "model.name"), ("steps", "train.steps")):
        if name not in new:
            new[name] = run.keys[key] if run.exists else None
    if "caveats" not in new:
        from fastdg.run.caveats import of_accuracies  # imported late, for a quick --help

        new["caveats"] = [{"kind": each.kind, "text": each.text} for each in of_accuracies(new)]
    return new


def checkpoint(stored: Stored, run: "Run") -> Fields:
    """Also gives `for_auto`: the keys that stand for `auto` there, beside those that the run chose."""
    new = {"ways": {"sources": "decoded"}, "split": None, "plugins": {}, "contents": None, **stored}
    new |= {"config": keys(stored["config"]), "for_auto": standing_for_auto(stored["config"])}
    if "precision" not in new:
        on_a_cpu = stored["throughput"]["on"].endswith(" CPU")  # where `auto` was always fp32
        new["precision"] = _precision(run, new["config"]) or ("fp32" if on_a_cpu else None)
    new.setdefault("choices", {"by_operation": {}, "unlogged": []})
    if selected := new["selected"]:
        by_accuracy = {"score": fmean(selected["by_domain"].values())}
        new["selected"] = {"by_class": {}, "figures": {}, "breakdown": {}} | by_accuracy | selected
    return new


def model(stored: Stored, path: Path, folder: "Run") -> Fields:
    """`stored` is the metadata of the file at `path`."""
    preprocessing = {"pixels": "plain", "fit": "squash", "pixel_range": None, "standardize": False}
    preprocessing |= stored["preprocessing"]
    training = stored.get("training", {})
    if {"keys", "precision", "live_bn", "retrained", "domains_seen"} - training.keys():
        training = _training_by_folder(path, folder, preprocessing["image_size"], "keys" in training) | training
    if "published" not in training and path.name == MODEL_FILE:
        with suppress(UserError):
            if folder.keys["model.pretrained"] is True and not folder.keys["model.init"]:
                training = training | {"published": [folder.keys["model.name"]]}
    training = training | {"keys": {key: value for key, value in training["keys"].items() if key in DEFAULT_KEYS}}
    return {"backbones": 1, "multilabel": False, **stored, "preprocessing": preprocessing, "training": training}


def _training_by_folder(path: Path, folder: "Run", image_size: object, has_keys: bool) -> Fields:
    """What an older model's file does not say, the run around it may."""
    run_keys, measured = folder.keys if folder.exists else {}, _result_of(folder)
    is_own = path.name == MODEL_FILE and folder.exists
    own = run_keys if is_own else DEFAULT_KEYS
    training = {
        "precision": (_precision(folder, own) if is_own else None) or "fp32",
        "live_bn": not own["model.freeze_bn"] and own["model.tune"] == "all",
        "retrained": measured.get("retrained", False),
        "domains_seen": measured.get("sources", []),
    }
    if not has_keys:
        of_data = {key: value for key, value in run_keys.items() if key.startswith("data.") or key == "seed"}
        training["keys"] = of_data | {"data.image_size": image_size}
        training["data_fingerprint"] = measured.get("data_fingerprint")
    return training


def _precision(run: "Run", run_keys: Stored) -> str | None:
    given = run_keys["train.precision"]
    precision: str | None = _result_of(run).get("precision", None if given == AUTO else given)
    return precision


def _result_of(run: "Run") -> Stored:
    with suppress(UserError):
        return run.result
    return {}
