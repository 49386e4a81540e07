"""`adapt --labels`: corrects a model's head with a few labelled images of a new domain, and measures it on others."""

import json
import logging
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor, nn

from fastdg.common.errors import UserError, counted
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index, Ints, Mask
from fastdg.data.label_table import Labels, read_labels
from fastdg.evaluation.calibration import IMAGES_OF, Calibration, fit_calibration, reference_of
from fastdg.evaluation.intervals import of_share
from fastdg.evaluation.novelty import fit_novelty
from fastdg.evaluation.reference import Features, Reference
from fastdg.methods.probe import fit_probe
from fastdg.model.adapt import on_target
from fastdg.model.calibrate import FEWEST_IMAGES, known_images
from fastdg.model.serving import stream_for
from fastdg.model.trained import Model
from fastdg.models.classifier import Head
from fastdg.models.task import Task
from fastdg.run.derived import DerivedFolder, save_derived
from fastdg.run.formats import ADAPTATION_FORMAT
from fastdg.run.lineage import memory_of

log = logging.getLogger(__name__)

L2 = 3e-4
NEW_SHARE = 0.5  # of the weight. The known images have the rest, so that their domains are not forgotten
LEVEL = 0.05


class Images(NamedTuple):
    features: Tensor
    labels: Tensor
    contents: Ints

    def without(self, contents: Ints) -> "Images":
        rows = np.flatnonzero(~np.isin(self.contents, contents))
        return Images(self.features[rows], self.labels[rows], self.contents[rows])


def teach(model: Model, table: Path, out: DerivedFolder) -> dict[str, Any]:
    """Changes the model, and writes it. Gives what adaptation.json holds."""
    if model.multilabel:
        raise UserError("--labels needs one class for each image. With several, train on them with model.init.")
    to_teach, to_measure = read_labels(table, model.classes)
    calibration, reference = known_images(model)
    index = _index_of(model, to_teach | to_measure)
    is_taught = np.array([file in to_teach for file in index.files])
    memory, others = _remembered(model, index, is_taught)
    features = model.embed(list(index.files))
    taught, held_out = _images(features, index, np.flatnonzero(is_taught)), _images(features, index, others)
    if not len(taught.labels):
        raise UserError("none of the images to teach can be read.")
    log.info("learning from %s. The model will have seen their domain", counted(len(taught.labels), "labelled image"))

    head = deepcopy(model.head).cpu().requires_grad_(False)
    known = Images(torch.from_numpy(reference.features), torch.tensor(reference.labels).long(), reference.contents)
    before = head(held_out.features).argmax(dim=1) == held_out.labels
    # An earlier round may have made the images to measure known ones.
    old, new = (head.prepare(each.features) for each in (known.without(held_out.contents), taught))
    head.weight.data, head.bias.data = corrected(head.linear(), old, new, taught.labels)
    model.head.load_state_dict(head.state_dict())
    after = head(held_out.features).argmax(dim=1) == held_out.labels

    has_enough = len(held_out.labels) >= FEWEST_IMAGES
    fitted, fitted_on = (held_out, f"{IMAGES_OF}{table.absolute()}") if has_enough else (known, calibration.fitted_on)
    refitted = fit_calibration(fitted.features, head(fitted.features), fitted.labels, fitted_on)
    calibration = _knowing(replace(refitted, novelty=calibration.novelty), head, known, reference, [taught, held_out])
    adapted = {"from": str(model.run.absolute()), "method": "labels", "images": len(taught.labels), "settings": {}}
    origin = {"adapted": adapted, "saw_unlabelled": True, "saw_labels": True}
    origin |= {"memory": memory.as_json()} if memory else {}
    save_derived(model, out, model.card.training | origin, calibration)
    record = {"format": ADAPTATION_FORMAT, **adapted, "paths": [str(table.absolute())]}
    record["measured"] = compared(before, after) if len(before) else None
    record["on_target"] = on_target(model, out.path)
    out.files().record.write(json.dumps(record, indent=2).encode())
    return record


def corrected(head: nn.Linear, known: Tensor, new: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A probe that is held near `head`. The known images keep its answers, since their own labels still validate."""
    shares = [(len(known), 1 - NEW_SHARE), (len(new), NEW_SHARE)]
    weights = torch.cat([new.new_full((count,), share / count) for count, share in shares if count])
    features, truth = torch.cat([known, new]), torch.cat([head(known).argmax(dim=1), labels])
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


def _index_of(model: Model, labels: Labels) -> Index:
    index = stream_for(model).index_of(labels)
    return replace(index, classes=model.classes, label=np.array([labels[file] for file in index.files]))


def _remembered(model: Model, index: Index, is_taught: Mask) -> tuple[Memory | None, Ints]:
    """What the new model will have been trained on, if that is known, and the rows to measure that are not among it."""
    stored = memory_of(model.card, index)
    earlier, copies = stored or Memory(), model.card.keys.get("data.copies")
    others = np.flatnonzero(~is_taught)
    memory = Memory.of(index, np.flatnonzero(is_taught), others[:0], with_signatures=copies == "near").after(earlier)
    if (is_seen := memory.has_trained_on(index, others, copies)).any():
        log.warning("left out %s to measure, as copies of what the model learns from", counted(is_seen.sum(), "image"))
    return stored and replace(memory, validated=earlier.validated), others[~is_seen]


def _images(features: Features, index: Index, rows: Ints) -> Images:
    rows = rows[~np.isnan(features[rows]).any(axis=1)]
    return Images(torch.from_numpy(features[rows]), torch.from_numpy(index.label[rows]), index.headers["content"][rows])


def _knowing(calibration: Calibration, head: Head, known: Images, earlier: Reference, new: list[Images]) -> Calibration:
    """The new domain joins the known ones, so that it is no longer drift, and a later round does not forget it."""
    new = [each.without(known.contents) for each in new]
    features, labels, contents = zip(known, *new, strict=True)
    every, classes = torch.cat(features), torch.cat(labels)
    logits, count = head(every), len(known.labels)
    domains = np.append(earlier.domains, np.full(len(every) - count, earlier.domains.max() + 1))
    predicted = (count * earlier.predicted + Task().counts(logits[count:]).numpy()) / len(every)
    reference = replace(reference_of(every, logits, classes, domains, np.concatenate(contents)), predicted=predicted)
    members = nn.functional.one_hot(classes, head.out_features).float()
    novelty = fit_novelty(every, members) if members.sum(dim=0).min() > 1 else calibration.novelty  # or a class is lost
    return replace(calibration, novelty=novelty, reference=reference.as_json())
