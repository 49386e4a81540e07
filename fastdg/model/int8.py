"""`export --int8`: the images that decide how far a model can be quantised, and what that costs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from fastdg.augment.views import Views
from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.config.presets import Settings
from fastdg.config.schema import AugmentConfig, Config
from fastdg.data.index import Ints
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.split import UNSEEN, all_rows
from fastdg.data.stratified import in_turns
from fastdg.data.wilds import VAL
from fastdg.evaluation.calibration import SOURCE_VALIDATION
from fastdg.model.labelled import ALL_IMAGES, Labelled, labelled
from fastdg.model.quantize import Images, as_input, latencies, quantize, session_of
from fastdg.recipe.probe_views import WHOLE, ViewLoader
from fastdg.run.model_file import SavedClassifier

MOST_LOST = 0.01
MOST_IMAGES, FEWEST_IMAGES = 600, 10
WANTED_VIEWS = 300  # so that one point is three of them
CALIBRATION_IMAGES = 32  # and a view of each
BATCH = 8


class Labels(NamedTuple):
    images: Images
    truth: Tensor


@dataclass(frozen=True)
class Int8:
    """What 8 bits have changed. Each pair has the figure in fp32, and then the one in 8 bits.

    Attributes:
        accuracy: A pair for the validation `images`, and one for their wider `views`.
        counts: How many of those there were.
        size: The file's bytes.
        latency: The seconds for one image, on this machine's CPU.
        layers: How many compute in `int8`, how many are only `stored_in_int8`, and how many are left in `float`.
    """

    accuracy: dict[str, tuple[float, float]]
    counts: dict[str, int]
    size: tuple[int, int]
    latency: tuple[float, float]
    layers: dict[str, int]


def in_8_bits(model: SavedClassifier, content: bytes, given: Settings) -> tuple[bytes, Int8]:
    calibration, sets = _images(model, given)
    exact = {name: _scores(model, content, own) for name, own in sets.items()}
    passed = exact

    def is_good(trial: bytes) -> bool:
        nonlocal passed
        found = {}
        for name, own in sets.items():
            found[name] = _scores(model, trial, own)
            if not (exact[name] - found[name] <= MOST_LOST + 1e-9).all():
                return False
        passed = found
        return True

    small, layers = quantize(content, calibration, is_good)
    return small, Int8(
        accuracy={name: (float(exact[name][0]), float(passed[name][0])) for name in sets},
        counts={name: len(own.images) for name, own in sets.items()},
        size=(len(content), len(small)),
        latency=latencies(content, small, calibration[:1]),
        layers=layers,
    )


def _scores(model: SavedClassifier, content: bytes, labels: Labels) -> Tensor:
    """The accuracy, and the mean probability of the right answer. Few images can leave the first unchanged by luck."""
    session, parts = session_of(content), []
    with tracked("checking in onnxruntime", len(labels.images), "images") as advance:
        for start in range(0, len(labels.images), BATCH):
            parts += session.run(["logits"], as_input(labels.images[start : start + BATCH]))
            advance(len(parts[-1]))
    logits = torch.from_numpy(np.concatenate(parts))
    is_right = model.task.decide(logits - torch.tensor(model.thresholds or 0)) == labels.truth
    likelihood = (-model.task.loss(logits / (model.temperature or 1), labels.truth, "none")).exp()
    scores = [is_right.view(len(logits), -1).all(dim=1).double().mean(), likelihood.double().mean()]
    if model.multilabel:  # with many classes, both of those are near 0
        scores.append(torch.tensor(average_precision_score(labels.truth, logits, average="micro")).double())
    return torch.stack(scores)


def _images(model: SavedClassifier, given: Settings) -> tuple[Images, dict[str, Labels]]:
    """Those that set the layers' ranges, and those that judge. The run's target is neither."""
    with labelled(model, given, "export", sources_only=True) as data:
        index, split, sets = data.evaluator.index, data.evaluator.split, data.sets
        rows = all_rows(sets.get(SOURCE_VALIDATION) or sets.get(VAL) or sets.get(ALL_IMAGES) or {})
        if len(rows := rows[split.label[rows] != UNSEEN]) < FEWEST_IMAGES:
            raise UserError(
                f"--int8 needs {FEWEST_IMAGES} labelled images that the model was not trained on, and has {len(rows)}. "
                "Name others with data.root=ROOT."
            )
        rows = in_turns(index, rows)[:MOST_IMAGES]
        ranging = in_turns(index, all_rows(split.train) if split.train else rows)[:CALIBRATION_IMAGES]
        numbers = range(math.ceil(WANTED_VIEWS / len(rows)))
        judging = {"images": _loaded(data, rows, [WHOLE]), "views": _loaded(data, rows, numbers)}
        return _loaded(data, ranging, [WHOLE, len(numbers)]).images, judging


def _loaded(data: Labelled, rows: Ints, numbers: Iterable[int]) -> Labels:
    evaluator, images, read = data.evaluator, [], []
    config = Config(data=data.config, augment=AugmentConfig(policy="trivial"))
    views = Views(config, evaluator.runtime, evaluator.runtime.ranks.shard(evaluator.batch_size))
    for number in numbers:
        loader = ViewLoader(evaluator.loader, evaluator.index, views, number)
        for request, pixels, failed in loader.load(evaluation_requests(evaluator.index, rows, evaluator.batch_size)):
            images.append(np.delete(pixels.cpu().numpy(), failed, axis=0))
            read.append(np.delete(request.rows, failed))
    return Labels(np.concatenate(images), torch.from_numpy(evaluator.split.labels_of(np.concatenate(read))))
