"""What a run says of itself: before its first step, and in result.json."""

import logging
import platform
import sys
from typing import Any

from fastdg.common.errors import counted, listed
from fastdg.data.caveats import as_json, of_skipped
from fastdg.data.split import Split
from fastdg.data.synthetic import ROOT_NAME
from fastdg.data.wilds import TEST, VAL, WILDS
from fastdg.engine.trainer import Trainer
from fastdg.evaluation import Evaluation
from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.resize import check_resize
from fastdg.recipe.inputs import Inputs, Loaders
from fastdg.run.caveats import of_accuracies

log = logging.getLogger(__name__)

LIBRARIES = ("fastdg", "torch", "torchvision", "timm", "kornia", "triton", "nvidia.dali")


def describe(split: Split, trainer: Trainer, loaders: Loaders) -> dict[str, Any]:
    """Says what is about to run, after any fallback, and returns that for result.json."""
    config, runtime, kernels = trainer.config, trainer.runtime, dict(trainer.kernels)
    backend = loaders.backend
    if (backend == "torch" or loaders.is_resident) and runtime.device.type == "cuda":
        kernels["resize"] = "triton" if use_triton(check_resize, runtime.device) else "torch"
    how = {
        "backend": backend,
        "resident": loaders.is_resident,
        "device": runtime.device.type,
        "device_name": runtime.device_name(),
        "precision": runtime.precision,
        "compiled": runtime.compiled,
        "cuda_graphs": bool(trainer.graphs),
        "scoring": [scorer.name for scorer in trainer.scorers.values()],
        "kernels": kernels,
        "shared_frozen_part": trainer.frozen is not None,
    }
    sources = listed([f"{name} ({len(rows):,})" for name, rows in split.train.items()])
    log.info(
        "%d classes; training on %s; target: %s", len(split.classes), sources, listed(list(split.target)) or "none"
    )
    words = [runtime.precision, "compiled" if runtime.compiled else "eager", f"{backend} loader"]
    if trainer.graphs:
        words.insert(2, "captured")
    if loaders.is_resident:
        words.append("sources kept on the device")
    if trainer.scorers:
        words.append(f"{' and '.join(dict.fromkeys(scorer.name for scorer in trainer.scorers.values()))} scoring")
    if trainer.frozen:
        words.append("frozen part shared")
    if runtime.ranks.count > 1:
        words.append(f"{runtime.ranks.count} processes")
    log.info("%s with %s on %s (%s)", config.method, config.model.name, runtime.device_name(), ", ".join(words))
    if runtime.device.type == "cuda":
        decoded = loaders.decoded_on()
        log.info("the GPU decodes %s, and the CPU %s", counted(decoded["gpu"], "file"), f"{decoded['cpu']:,}")
    for number, theirs in enumerate(runtime.ranks.from_each(how)):
        if unlike := [f"{name}={value}" for name, value in theirs.items() if value != how[name]]:
            log.warning("unlike rank 0, rank %d runs with %s", number, ", ".join(unlike))
    return how


def outcome(
    inputs: Inputs, trainer: Trainer, loaders: Loaders, on_target: Evaluation | None, how: dict[str, Any]
) -> dict[str, Any]:
    config, split, selection = inputs.config, inputs.split, trainer.selection
    assert selection.validation is not None  # the last step is always evaluated
    result = {
        "method": config.method,
        "objective": config.objective.name,
        "model": config.model.name,
        "tune": config.model.tune,
        "seed": config.seed,
        "sources": list(split.train),
        "target": config.data.target,
        "classes": split.classes,
        "steps": config.train.steps,
        "selected_step": selection.step,
        "retrained": config.train.retrain,
        "val_accuracy": selection.validation.accuracy,
        "val_by_domain": selection.validation.by_domain,
        **{f"val_{name}": value for name, value in selection.validation.figures.items()},
        "selected_by": config.train.select_by,
        "val_score": selection.validation.score,
        "start_score": selection.start_score,
        "probe_val_accuracy": selection.probe_accuracy,
        "target_accuracy": on_target and on_target.accuracy,
        "target_by_domain": on_target.by_domain if on_target else {},
        **{f"target_{name}": value for name, value in (on_target.figures if on_target else {}).items()},
        "multilabel": config.data.multilabel,
        "init": config.model.init,
        "world_size": trainer.runtime.ranks.count,
        "official_split": split.official,
        "left_out": split.record["left_out"] if split.record else {},
        "synthetic_data": config.data.root == ROOT_NAME,
        **inputs.images.fingerprints,
        "versions": _versions(),
        "val_by_class": selection.validation.by_class,
        "target_by_class": on_target.by_class if on_target else {},
        "wider_by_operation": trainer.metrics.choices.state_dict()["by_operation"],
        **how,
        "backend": loaders.backend,
        "decoded_on": loaders.decoded_on(),
        "ways": trainer.runtime.ways.taken,
        "given_up": list(trainer.runtime.ways.given_up),
        "layout": inputs.index.layout,
        "skipped_files": len(loaders.skipped.lines),
        "images": dict(sorted(loaders.skipped.bad.sizes.items())),
    }
    caveats = [*inputs.caveats, *of_skipped(inputs.index, loaders.skipped.bad.skipped, split), *of_accuracies(result)]
    return result | {"caveats": as_json(caveats)}


def wilds_outcome(inputs: Inputs, trainer: Trainer, loaders: Loaders, on_target: Evaluation | None) -> dict[str, Any]:
    """The field `wilds` of result.json, if the run has WILDS's split. The model must have the selected weights."""
    if not inputs.split.wilds:
        return {}
    measured = {VAL: trainer.selection.validation, TEST: on_target, **loaders.measure_in_distribution()}
    sets = {
        name: {"accuracy": own.accuracy, **own.figures, **own.breakdown}
        for name in inputs.split.wilds
        if (own := measured[name])
    }
    return {"wilds": WILDS[inputs.index.layout].described() | {"sets": sets}}


def _versions() -> dict[str, str]:
    loaded = {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
    return {"python": platform.python_version(), **loaded}
