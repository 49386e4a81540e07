"""Fits a trained model to unlabelled images of a new domain. It is the only code that lets a model see its target."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdg.common.errors import TrainingError, UserError
from fastdg.common.tracking import tracked
from fastdg.config.sizing import AUTO
from fastdg.data.index.files import Files
from fastdg.data.layouts.walk import image_paths
from fastdg.data.wilds import TEST
from fastdg.methods.adaptation import cautious
from fastdg.methods.adaptation.adabn import adabn
from fastdg.methods.adaptation.t3a import t3a
from fastdg.methods.adaptation.tent import tent
from fastdg.model.calibrate import fit_anew
from fastdg.model.labelled import TRAINED, labelled
from fastdg.model.serving import prepared, runtime_of, stream_for
from fastdg.model.trained import Model, load
from fastdg.models.inference import Plain
from fastdg.run import Run
from fastdg.run.derived import DerivedFolder, save_derived
from fastdg.run.formats import ADAPTATION_FORMAT
from fastdg.run.result import Result

log = logging.getLogger(__name__)

FEWEST_IMAGES = 16
CHECKED_IMAGES = 2000  # for a collapse, and for confidence
HEAD_IMAGES = 5000  # whose features the default keeps in memory
MOSTLY, NEARLY_ALL = 0.8, 0.9  # of the predictions, in one class
TENT_RATE, SUPPORTS = 1e-4, 20


class Recipe(NamedTuple):
    """The command's flags. None means the method's default."""

    method: str
    batch: int
    seed: int
    lr: float | None
    supports: int | None


def adapt(model: Model, paths: list[Path], out: DerivedFolder, recipe: Recipe) -> dict[str, Any]:
    """Changes the model, and writes it. Gives what adaptation.json holds."""
    runtime, live_bn = runtime_of(model), bool(model.batch_norms()) and model.card.live_bn
    method, settings = _method(model, recipe, live_bn)
    images = _Images(model, image_paths(paths), recipe)
    original = images.logits()
    if (readable := images.readable) < FEWEST_IMAGES:
        raise UserError(f"adapting needs at least {FEWEST_IMAGES} images, and {readable} can be read in those paths.")

    most = HEAD_IMAGES if method == "auto" and not live_bn else readable
    log.info("adapting to %s images. The new model will have seen their domain", f"{min(readable, most):,}")
    if method == "auto":
        _cautiously(model, images, live_bn, int(settings["supports"]))
    elif method == "tent":
        tent(model, images.batches, settings["lr"], runtime, live_bn)
    else:
        with runtime.autocast():
            if method == "bn":
                adabn(model, images.batches)
            else:
                t3a(model, images.batches, int(settings["supports"]))
    logits = images.logits()
    before, after = model.task.counts(original), model.task.counts(logits)
    _refuse_collapse(model, before, after)
    if method == "auto":
        cautious.limit_confidence(model.head, logits, float(model.task.confidence(original).mean()), model.task)

    adapted = {"from": str(model.run.absolute()), "method": method, "images": min(images.readable, most)}
    adapted |= {"settings": settings | {"batch": recipe.batch, "seed": recipe.seed, "precision": runtime.precision}}
    save_derived(model, out, model.card.training | {"adapted": adapted, "saw_unlabelled": True})
    record = {"format": ADAPTATION_FORMAT, **adapted, "paths": [str(path.absolute()) for path in paths]}
    for name, counts in (("predicted_before", before), ("predicted_after", after)):
        record[name] = dict(zip(model.classes, counts.tolist(), strict=True))
    record["on_target"] = on_target(model, out.path)
    out.files().record.write(json.dumps(record, indent=2).encode())
    return record


@torch.no_grad()
def _cautiously(model: Model, images: "_Images", live_bn: bool, supports: int) -> None:
    if live_bn:
        with runtime_of(model).autocast():
            adabn(model, images.batches, cautious.FIRST_LAYERS)
    if model.multilabel:
        return
    z = model.head.prepare(images.through(images.network.features, "adapting", HEAD_IMAGES))
    head = model.head.linear()
    if (counts := model.task.counts(head(z))).max() >= MOSTLY * len(z):
        raise UserError(
            f"the model takes {counts.max() / len(z):.0%} of these images for '{model.classes[int(counts.argmax())]}', "
            "so it cannot tell their domain from their class. Give images of more classes. If they are evenly mixed "
            f"already, add --method {'bn' if live_bn else 't3a'}."
        )
    temperature, mean_logits = _on_the_sources(model)
    if mean_logits is not None:
        cautious.remove_shift(head, z, mean_logits.to(z.device), temperature)
    if cautious.shows_every_class(head, z, temperature):
        cautious.blend_in_prototypes(head, z, supports)
    elif live_bn or mean_logits is not None:
        log.info("some classes seem rare in these images, so the head gets no prototypes from them")
    else:
        raise UserError(
            f"some classes seem rare in these images, and {model.run} has no record of how it sees each class. "
            f"Give images of every class, or first run `fastdg calibrate {model.run} data.root=LABELLED --out DIR`."
        )


def _on_the_sources(model: Model) -> tuple[float, Tensor | None]:
    """The temperature and each class's mean logits. If the model's file lacks them, its data may still be at hand."""
    calibration = model.card.calibration
    if not (calibration and calibration.mean_logits):
        with suppress(UserError):  # the model's own statistics may have changed by now
            calibration = fit_anew(load(model.run, model.head.weight.device, model.precision), {})
    return (calibration.temperature, calibration.logits_by_class()) if calibration else (1.0, None)


def _method(model: Model, recipe: Recipe, live_bn: bool) -> tuple[str, dict[str, float]]:
    has_bn, method = bool(model.batch_norms()), recipe.method
    if model.multilabel and method != "bn" and not (method == "auto" and live_bn):
        cure = "Use --method bn" if has_bn else f"{model.config.name} has no batch norm, so it cannot be adapted"
        raise UserError(f"--method {method} needs one class for each image, and this model allows any number. {cure}.")
    if method == "bn" and not has_bn:
        raise UserError(f"{model.config.name} has no batch norm. Use --method t3a or tent.")
    if method == "bn" and not live_bn:
        log.warning("this model was trained with frozen batch norm, so new statistics are likely to harm it")
    for flag, value, owner in (("--lr", recipe.lr, "tent"), ("--supports", recipe.supports, "t3a")):
        if value is not None and method != owner and (method, owner) != ("auto", "t3a"):
            raise UserError(f"{flag} belongs to --method {owner}, and the method here is {method}.")
    if method == "tent":
        return method, {"lr": recipe.lr or TENT_RATE}
    return method, {} if method == "bn" else {"supports": recipe.supports or SUPPORTS}


class _Images:
    """The files in a random order. A folder's own order would give batches of one class, with the wrong statistics."""

    def __init__(self, model: Model, paths: Iterator[str], recipe: Recipe) -> None:
        self.network, self.size, self.stream = Plain(model, runtime_of(model)), recipe.batch, stream_for(model)
        self.files = Files.of(paths)
        self.order = np.random.default_rng(recipe.seed).permutation(len(self.files))

    @property
    def readable(self) -> int:
        return len(self.files) - len(self.stream.skipped)

    def batches(self, name: str = "adapting", most: int | None = None) -> Iterator[Tensor]:
        """Of about equal size. A single image has no statistics, so a last one that is alone is left out."""
        rows = self.order[:most]
        size = math.ceil(len(rows) / math.ceil(len(rows) / self.size)) if len(rows) else 1
        with tracked(name, len(rows), "images") as advance:
            for _, images in self.stream.readable(map(self.files.__getitem__, rows), size):
                if len(images) > 1:
                    yield images
                advance(len(images))

    def through(self, network: Callable[[Tensor], Tensor], name: str, most: int) -> Tensor:
        """What it gives for the first images."""
        return torch.cat(list(map(network, self.batches(name, most))) or [torch.empty(0)])

    def logits(self) -> Tensor:
        if not (logits := self.through(self.network, "checking", CHECKED_IMAGES).cpu()).isfinite().all():
            raise TrainingError("the model's logits are not finite, so nothing is written. With Tent, lower --lr.")
        return logits


def _refuse_collapse(model: Model, before: Tensor, after: Tensor) -> None:
    shares_before, shares = (counts / counts.sum().clamp(min=1) for counts in (before, after))
    in_use_before, in_use = (float(torch.special.entr(own).sum().exp()) for own in (shares_before, shares))
    if model.multilabel and before.any() and not after.any():
        sign = "it finds no class in any image"
    elif not model.multilabel and (shares.max() == 1 or (shares.max() >= NEARLY_ALL and shares_before.max() < MOSTLY)):
        sign = f"it calls {shares.max():.0%} of the images '{model.classes[int(shares.argmax())]}'"
    elif in_use < in_use_before / 2:
        sign = f"it spreads the images over about {in_use:.1f} classes, where the original uses {in_use_before:.1f}"
    else:
        return
    cure = "Give images of more classes, or try another --method or a lower --lr"
    raise TrainingError(f"the adapted model has collapsed: {sign}. Nothing is written. {cure}.")


def on_target(model: Model, out: Path) -> dict[str, Any] | None:
    """The accuracy on the original run's labelled target, if it had one. The new model is already written."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # a bare model has no result, and data may have moved
        original = Run(model.card.path.parent)
        result = original.result
        if result["target"] is None:
            return None
        with labelled(load(out, model.head.weight.device, model.precision), {}, "evaluate") as data:
            target = data.sets[TEST if data.evaluator.split.wilds else "target"]
            found, root = data.evaluator(data.network, target), data.evaluator.index.root
            if TRAINED in data.sets:  # the original is measured without those too
                earlier = prepared(load(model.run, model.head.weight.device, model.precision))
                same_rows = data.evaluator(Plain(earlier, data.evaluator.runtime), target)
                result = Result({**result, "target_accuracy": same_rows.accuracy})
        # With several labels, accuracy depends on thresholds, which only the original has.
        figure = "mean_average_precision" if model.multilabel else "accuracy"
        before, after = result[f"target_{figure}"], found.figures.get(figure, found.accuracy)
        trained_with = original.keys | dict.fromkeys(original.chosen, AUTO)
        about = {"data": root.name, "method": result["method"], "seed": result["seed"], "keys": trained_with}
        return about | {"target": " + ".join(target), "figure": figure, "before": before, "after": after}
    log.info("the run's result or its data is not at hand, so the new model is not measured")
    return None
