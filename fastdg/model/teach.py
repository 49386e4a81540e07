"""`adapt --labels`: corrects a model's head with a few labelled images of a new domain, and measures it on others."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor, nn

from fastdg.common.errors import UserError, counted
from fastdg.data.copies.memory import Memory
from fastdg.data.label_table import Labels, read_labels
from fastdg.evaluation.calibration import IMAGES_OF, Calibration, fit_calibration, reference_of
from fastdg.evaluation.intervals import of_share
from fastdg.evaluation.novelty import fit_novelty
from fastdg.evaluation.reference import Reference
from fastdg.methods.probe import fit_probe
from fastdg.model.adapt import on_target
from fastdg.model.calibrate import FEWEST_IMAGES, known_images
from fastdg.model.serving import stream_for
from fastdg.model.trained import Model
from fastdg.run.derived import DerivedFolder, save_derived
from fastdg.run.formats import ADAPTATION_FORMAT
from fastdg.run.lineage import memory_of

log = logging.getLogger(__name__)

L2 = 3e-4
NEW_SHARE = 0.5  # of the weight. The known images have the rest, so that their domains are not forgotten
LEVEL = 0.05


def teach(model: Model, table: Path, out: DerivedFolder) -> dict[str, Any]:
    """Changes the model, and writes it. Gives what adaptation.json holds."""
    if model.multilabel:
        raise UserError("--labels needs one class for each image. With several, train on them with model.init.")
    to_teach, to_measure = read_labels(table, model.classes)
    _, known = known_images(model)
    memory, to_measure = _remembered(model, to_teach, to_measure)
    (features, labels), (held_out, truth) = _features(model, to_teach), _features(model, to_measure)
    log.info("learning from %s. The new model will have seen their domain", counted(len(labels), "labelled image"))

    with torch.no_grad():
        before = model.head(held_out).argmax(dim=1) == truth
        old = model.head.prepare(torch.from_numpy(known.features).to(features.device))
        new = model.head.prepare(features)
        weight, bias = corrected(model.head.linear(), old, torch.tensor(known.labels).to(labels), new, labels)
        model.head.weight.copy_(weight)
        model.head.bias.copy_(bias)
        measured = compared(before, model.head(held_out).argmax(dim=1) == truth) if len(truth) else None
        recalibrated = _calibrated(model, known, held_out, truth, table) if len(truth) >= FEWEST_IMAGES else None

    adapted = {"from": str(model.run.absolute()), "method": "labels", "images": len(labels), "settings": {}}
    origin = model.card.training | {"adapted": adapted, "saw_unlabelled": True, "saw_labels": True}
    if not recalibrated:
        log.info("with fewer than %d images to measure, the new model is not calibrated", FEWEST_IMAGES)
    save_derived(model, out, origin | {"memory": memory.as_json()}, recalibrated)
    record = {"format": ADAPTATION_FORMAT, **adapted, "paths": [str(table.absolute())], "measured": measured}
    record["on_target"] = on_target(model, out.path)
    out.files().record.write(json.dumps(record, indent=2).encode())
    return record


def corrected(
    head: nn.Linear, known: Tensor, known_labels: Tensor, new: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """A probe that is held near `head`."""
    shares = [(len(known), 1 - NEW_SHARE), (len(new), NEW_SHARE)]
    weights = torch.cat([new.new_full((count,), share / count) for count, share in shares])
    features, truth = torch.cat([known, new]), torch.cat([known_labels, labels])
    return fit_probe(features[None], truth, weights[None], head.out_features, L2, head, holds_bias=True)


def compared(before: Tensor, after: Tensor) -> dict[str, Any]:
    """Of whether each model is right on the same images. The test is McNemar's exact one."""
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    p_value = float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
    found: dict[str, Any] = {"images": len(before), "gained": gained, "lost": lost, "p_value": p_value}
    for name, right in (("before", before), ("after", after)):
        accuracy = int(right.sum()) / len(right)
        found[name] = {"accuracy": accuracy, "interval": of_share(accuracy, len(right)).tolist()}
    return found | {"verdict": "unclear" if p_value >= LEVEL else "better" if gained > lost else "worse"}


def _remembered(model: Model, to_teach: Labels, to_measure: Labels) -> tuple[Memory, Labels]:
    """What the new model will have been trained on, and the images to measure that are not among that."""
    index, copies = stream_for(model).index_of([*to_teach, *to_measure]), model.card.keys.get("data.copies")
    files = np.array(list(index.files), object)
    index = replace(index, classes=model.classes, label=np.array([(to_teach | to_measure)[file] for file in files]))
    is_taught = np.array([file in to_teach for file in files])
    if not is_taught.any():
        raise UserError("none of the images to teach can be read.")
    earlier, others = memory_of(model.card, index) or Memory(), np.flatnonzero(~is_taught)
    memory = Memory.of(index, np.flatnonzero(is_taught), others[:0], with_signatures=copies == "near").after(earlier)
    is_seen = memory.has_trained_on(index, others, copies) if len(others) else np.zeros(0, bool)
    if is_seen.any():
        log.warning("left out %s to measure, as copies of what the model learns from", counted(is_seen.sum(), "image"))
    return replace(memory, validated=earlier.validated), {file: to_measure[file] for file in files[others[~is_seen]]}


def _features(model: Model, labels: Labels) -> tuple[Tensor, Tensor]:
    features, device = torch.from_numpy(model.embed(list(labels))), model.head.weight.device
    is_read = ~features.isnan().any(dim=1)
    return features[is_read].to(device), torch.tensor(list(labels.values()), dtype=torch.long)[is_read].to(device)


def _calibrated(model: Model, known: Reference, features: Tensor, labels: Tensor, table: Path) -> Calibration:
    """Its confidence is fitted to the new domain. That domain is now a known one, beside the earlier ones."""
    every = torch.cat([torch.from_numpy(known.features).to(features.device), features])
    logits, every, count = model.head(every).cpu(), every.cpu(), len(known.labels)
    classes = torch.cat([torch.tensor(known.labels), labels.cpu()])
    domains = np.concatenate([known.domains, np.full(len(labels), known.domains.max() + 1)])
    return replace(
        fit_calibration(every[count:], logits[count:], classes[count:], f"{IMAGES_OF}{table.absolute()}"),
        novelty=fit_novelty(every, nn.functional.one_hot(classes, len(model.classes)).float()),
        reference=reference_of(every, logits, classes, domains).as_json(),
    )
