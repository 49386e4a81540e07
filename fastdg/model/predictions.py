"""A model's answers for any number of images, a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg.common.errors import check_range
from fastdg.common.tracking import Work
from fastdg.config.checks import checked
from fastdg.config.sizing import RANGE_KEY
from fastdg.data.spelling import as_label
from fastdg.model.decision import Decider, Options
from fastdg.model.serving import in_use, require_finite, runtime_of, stream_for
from fastdg.models.inference import Plain
from fastdg.progress import show_work
from fastdg.run.model_file import SavedClassifier

Columns = dict[str, NDArray[Any]]  # each has a row for every image

BRIEF = 4  # batches, for which a bar would only flicker


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a model says of some images. Every list and array has one row for each image, in the order given.

    A file that cannot be read keeps its row. Its label is `None`, its numbers are NaN, and `errors` says why.

    Attributes:
        labels: Each image's class, or `None` if it was rejected. With several labels, it is the list of the classes
            that are present, with the likeliest first. A model that was fitted on whole numbers gives whole numbers.
        confidences: The probability of each image's likeliest class, as an array `[N]`. With several labels, each
            image has a list, which goes with that in `labels`.
        probabilities: Those of all the classes, as an array `[N, classes]`.
        classes: The class of each column of `probabilities`.
        top: Each image's likeliest classes, as pairs of a class and its probability. A rejected image has them too.
        rejected: Whether each image's confidence is below the threshold, or `None` if there is no threshold.
        novelty: How unlike the trained classes each image is, from 0 to 1, or `None` if that was not asked for.
        paths: Each image's file, or `None` if the image was in memory.
        errors: Why each file could not be read, or `None` if it could.
    """

    labels: list[Any]
    confidences: Any
    probabilities: NDArray[np.float32]
    classes: list[Any]
    top: list[list[tuple[Any, float]]]
    rejected: NDArray[np.bool_] | None
    novelty: NDArray[np.float32] | None
    paths: list[str | None]
    errors: list[str | None]

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        shown = ", ".join([*map(repr, self.labels[:5]), *["..."] * (len(self) > 5)])
        unread = f", {count:,} not read" if (count := sum(map(bool, self.errors))) else ""
        return f"<Predictions for {len(self):,} images{unread}: {shown}>"


def answers(
    model: SavedClassifier,
    images: Any,
    options: Options,
    batch_size: int,
    pixel_range: Any,
    with_features: bool = False,
) -> Iterator[Columns]:
    """For `ranked`."""
    decider = Decider(model, options)

    def kept(features: Tensor) -> dict[str, Tensor]:
        said = decider(features) | ({"features": features} if with_features else {})
        return {name: own for name, own in said.items() if name not in ("logits", "labels", "confidences")}

    return outputs(model, images, kept, batch_size, pixel_range)


def outputs(
    model: SavedClassifier, images: Any, make: Callable[[Tensor], dict[str, Tensor]], batch_size: int, pixel_range: Any
) -> Iterator[Columns]:
    """What `make` gives for each batch's features, with its `paths` and `errors`. No image gives one empty batch."""
    check_range("batch_size", batch_size, 1)
    stream = stream_for(model, checked(RANGE_KEY, np.asarray(pixel_range).tolist()))
    network, is_empty = Plain(model, runtime_of(model)), True

    @torch.no_grad()
    def columns(features: Tensor, paths: list[str | None], errors: list[str | None]) -> Columns:
        made = {name: own.float() if own.is_floating_point() else own for name, own in make(features).items()}
        arrays = {name: own.numpy(force=True).copy() for name, own in made.items()}
        for own in arrays.values():
            own[list(map(bool, errors))] = False if own.dtype == bool else np.nan
        return arrays | {"paths": np.array(paths, object), "errors": np.array(errors, object)}

    with closing(stream.batches(images, batch_size)) as batches:  # or a kept traceback would keep its threads
        for paths, pixels, errors in batches:
            with in_use(model):
                found, is_empty = columns(require_finite(network.features(pixels)), paths, errors), False
            yield found
    if is_empty:
        yield columns(model.head.weight.new_empty(0, model.head.pooled), [], [])


def joined(batches: Iterator[Columns], name: str, progress: bool) -> Columns:
    first, parts = list(islice(batches, BRIEF)), []
    with show_work(Work(name, None, "images")) if progress and len(first) == BRIEF else nullcontext() as advance:
        for part in chain(first, batches):
            parts.append(part)
            if advance:
                advance(len(part["paths"]))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def ranked(columns: Columns, model: SavedClassifier, most: int) -> Predictions:
    classes = [as_label(name, bool(model.card.keys.get("data.integer_labels"))) for name in model.classes]
    probabilities, present = columns["probabilities"], columns.get("present")
    paths, errors = columns["paths"].tolist(), columns["errors"].tolist()
    top = []
    for row, shares in enumerate(probabilities):
        order = np.argsort(-shares, kind="stable")
        order = order[: 0 if errors[row] else most] if present is None else order[present[row, order]]
        top.append([(classes[number], float(shares[number])) for number in order])
    labels: list[Any]
    if present is None:
        labels, confidences = [own[0][0] if own else None for own in top], probabilities.max(axis=1)
    else:
        labels, confidences = ([[pair[at] for pair in own] for own in top] for at in (0, 1))
    has_none = columns["errors"].astype(bool) | columns.get("rejected", False)
    labels = [None if is_none else label for label, is_none in zip(labels, has_none, strict=True)]
    rejected, novelty = columns.get("rejected"), columns.get("novelty")
    return Predictions(labels, confidences, probabilities, classes, top, rejected, novelty, paths, errors)
