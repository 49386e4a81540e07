"""Loads a saved model for use, and labels any number of files with it, a batch at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from fastdg.config.schema import TrainConfig
from fastdg.model.decision import Decider
from fastdg.model.reading import image_batches
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.folding import fold_frozen_bn
from fastdg.run import ModelCard
from fastdg.run.model_file import load
from fastdg.runtime.device import Runtime, choose_runtime


class Prediction(NamedTuple):
    path: str
    ranked: list[tuple[str, float]]  # the top classes with their confidences, or with several labels those present
    is_rejected: bool
    novelty: float | None


def serve(run: Path, config: TrainConfig) -> tuple[Classifier, Runtime]:
    """The model on its device, prepared as it was when training measured it."""
    model = load(run)
    runtime = choose_runtime(replace(config, compile=False, cuda_graphs=False), began_in=ModelCard.read(run).precision)
    fold_frozen_bn(model)
    model.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model, runtime


def predict(decider: Decider, runtime: Runtime, paths: Iterable[str], batch_size: int) -> Iterator[Prediction]:
    """For each readable file, in order."""
    classes = decider.model.classes
    for read, images in image_batches(decider.model, paths, batch_size):
        with torch.no_grad(), runtime.autocast():
            outputs = {name: values.tolist() for name, values in decider(images).items() if name != "logits"}
        for row, path in enumerate(read):
            own = {name: values[row] for name, values in outputs.items()}
            if "present" in own:
                answers = zip(classes, own["confidences"], own["present"], strict=True)
                ranked = sorted(((name, p) for name, p, is_present in answers if is_present), key=lambda pair: -pair[1])
            else:
                ranked = [(classes[label], p) for label, p in zip(own["labels"], own["confidences"], strict=True)]
            yield Prediction(path, ranked, own.get("rejected", False), own.get("novelty"))
