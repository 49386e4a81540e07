"""What a run says of itself: before its first step, and in result.json."""

import logging
import platform
import sys
from copy import deepcopy
from typing import Any

from fastdg.common.errors import counted, listed
from fastdg.data.caveats import as_json, of_skipped
from fastdg.data.synthetic import ROOT_NAME
from fastdg.data.wilds import TEST, VAL, WILDS
from fastdg.evaluation import Evaluation
from fastdg.evaluation.calibration import Calibration
from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.resize import check_resize
from fastdg.recipe.inputs import Result
from fastdg.recipe.job import Job
from fastdg.run.caveats import of_accuracies

log = logging.getLogger(__name__)

LIBRARIES = ("fastdg", "torch", "torchvision", "timm", "kornia", "triton", "nvidia.dali")


def _how_it_runs(job: Job) -> dict[str, Any]:
    trainer, loaders, runtime, kernels = job.trainer, job.loaders, job.trainer.runtime, dict(job.trainer.kernels)
    if (loaders.backend == "torch" or loaders.is_resident) and runtime.device.type == "cuda":
        kernels["resize"] = "triton" if use_triton(check_resize, runtime.device) else "torch"
    return {
        "backend": loaders.backend,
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


def announce(job: Job) -> None:
    """Says what is about to run, after any fallback."""
    config, split, runtime, how = job.inputs.config, job.inputs.split, job.trainer.runtime, _how_it_runs(job)
    sources = listed([f"{name} ({len(rows):,})" for name, rows in split.train.items()])
    log.info(
        "%d classes; training on %s; target: %s", len(split.classes), sources, listed(list(split.target)) or "none"
    )
    traits = {
        runtime.precision: True,
        "compiled" if runtime.compiled else "eager": True,
        "captured": how["cuda_graphs"],
        f"{how['backend']} loader": True,
        "sources kept on the device": how["resident"],
        f"{' and '.join(dict.fromkeys(how['scoring']))} scoring": how["scoring"],
        "frozen part shared": how["shared_frozen_part"],
        f"{runtime.ranks.count} processes": runtime.ranks.count > 1,
    }
    words = [trait for trait, holds in traits.items() if holds]
    log.info("%s with %s on %s (%s)", config.method, config.model.name, runtime.device_name(), ", ".join(words))
    if runtime.device.type == "cuda":
        decoded = job.loaders.decoded_on()
        log.info("the GPU decodes %s, and the CPU %s", counted(decoded["gpu"], "file"), f"{decoded['cpu']:,}")
    for number, theirs in enumerate(runtime.ranks.from_each(how)):
        if unlike := [f"{name}={value}" for name, value in theirs.items() if value != how[name]]:
            log.warning("unlike rank 0, rank %d runs with %s", number, ", ".join(unlike))


def measure(job: Job, speed: float, averaged_steps: list[int] | None, calibration: Calibration | None) -> Result:
    """The model must have the selected weights."""
    inputs, trainer, loaders = job.inputs, job.trainer, job.loaders
    config, split, selection = inputs.config, inputs.split, trainer.selection
    assert selection.validation is not None  # the last step is always evaluated
    thresholds = calibration.thresholds if calibration else None
    on_target = job.judge.measure(split.target, thresholds) if split.target else None
    wilds = {"wilds": _wilds(job, on_target)} if split.wilds else {}
    start_score, probe_accuracy = job.at_start()
    plain_probe = _plain_probe(job, on_target)
    loaders.skipped.collect()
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
        "start_score": start_score,
        "probe_val_accuracy": probe_accuracy,
        "plain_probe": plain_probe,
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
        **_how_it_runs(job),
        "plugins": job.plugins,
        "images_per_second": speed,
        "averaged_steps": averaged_steps,
        "temperature": calibration and calibration.temperature,
        **wilds,
        **({"bank": inputs.bank.digest} if inputs.bank else {}),
        "decoded_on": loaders.decoded_on(),
        "ways": trainer.runtime.ways.taken,
        "given_up": list(trainer.runtime.ways.given_up),
        "layout": inputs.index.layout,
        "skipped_files": len(loaders.skipped.lines),
        "images": dict(sorted(loaders.skipped.bad.sizes.items())),
    }
    caveats = [*inputs.caveats, *of_skipped(inputs.index, loaders.skipped.bad.skipped, split), *of_accuracies(result)]
    return result | {"caveats": as_json(caveats)}


def _plain_probe(job: Job, on_target: Evaluation | None) -> dict[str, float | None] | None:
    """The figures of the probe on whole images alone. `on_target` is the run's own."""
    trainer, target, weights = job.trainer, job.inputs.split.target, dict(job.trainer.plain_probe)
    if not weights:
        return None
    if job.earlier:
        validation = (job.earlier.get("plain_probe") or {}).get("validation")
    elif "validation" in weights:
        validation = float(weights.pop("validation"))
    else:
        at_start = trainer.record.lines[0]
        validation = at_start.get("val_mean_average_precision", at_start["val_accuracy"])
    if trainer.step and not trainer.start:  # it trained as the twin of a run with no target
        on_target = None
    if on_target and (trainer.selection.step or not job.inputs.config.has_plain_probe):
        model = trainer.final_model.with_state(trainer.start) if trainer.step else trainer.final_model
        head = deepcopy(model.head)
        head.load_state_dict(weights)
        on_target = job.judge.before_training(model).with_head(head).measure(target)
    return {"validation": validation, "target": on_target.headline if on_target else None}


def _wilds(job: Job, on_target: Evaluation | None) -> dict[str, Any]:
    """Its two sets from the training domains have no say in anything."""
    inputs = job.inputs
    measured = {VAL: job.trainer.selection.validation, TEST: on_target}
    measured |= {
        name: job.judge.measure({name: rows}) for name, rows in inputs.split.wilds.items() if name not in measured
    }
    sets = {
        name: {"accuracy": own.accuracy, **own.figures, **own.breakdown}
        for name in inputs.split.wilds
        if (own := measured[name])
    }
    return WILDS[inputs.index.layout].described() | {"sets": sets}


def _versions() -> dict[str, str]:
    loaded = {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
    return {"python": platform.python_version(), **loaded}
