"""The model that `fastdg.load` gives."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdg.common.errors import UserError, check_range
from fastdg.config.checks import build, checked
from fastdg.config.presets import Settings
from fastdg.config.sizing import RANGE_KEY
from fastdg.model.decision import Options
from fastdg.model.evaluate import Figures, evaluate_any
from fastdg.model.labelled import HOW_TO_RUN
from fastdg.model.predictions import Predictions, joined, outputs, predictions
from fastdg.run import ModelCard
from fastdg.run.model_file import SavedClassifier
from fastdg.runtime.device import choose_runtime

LOWEST, HIGHEST = -0.5, 2.0  # of floats that are meant to run from 0 to 1. A resize or noise may overshoot


class Model(SavedClassifier):
    """A trained model: an `nn.Module` that can also predict, embed and evaluate.

    Calling it takes RGB images `[N, 3, H, W]` of its own size, as floats from 0 to 1 or as uint8. It normalises them
    and gives logits. It refuses values on another scale, such as floats from 0 to 255 or normalised ones.

    Its methods do all the preprocessing. They run on the model's own device and with its current weights, and they
    leave it as it was. A mistake in what they are given raises a `UserError`.

    Attributes:
        classes: The names of the logits.
        image_size: The `data.image_size` that it was trained with.
        fit: Its `data.fit`.
        pixels: Its `data.pixels`.
        pixel_range: Its `data.pixel_range`.
        multilabel: Its `data.multilabel`.
        temperature: Divide the logits by this for a calibrated confidence. `None` if it has not been calibrated.
        thresholds: With several labels, the logit from which each class is present. Otherwise `None`.
        card: All else that its file says.
    """

    def predict(self, images: Any, *, batch_size: int = 64, pixel_range: Any = None, **options: Any) -> Predictions:
        """Labels one image or many.

        Args:
            images: A path of a file or a folder, a PIL image, an array or a tensor. Or any number of those, in a list,
                a DataFrame's column, a Dataset, a DataLoader or a generator. They may differ in size. An array is
                `[H, W]`, `[H, W, C]` or `[C, H, W]` with 1, 3 or 4 channels, or a stack of such images. It holds
                uint8, uint16, or floats from 0 to 1 or from 0 to 255. Normalised values are refused. `[3, H, W]` and
                `[4, H, W]` are one image, so give three or four grey images as a list.
            batch_size: How many images the model takes at a time. Only a few batches are in memory at once.
            pixel_range: The values of black and white in images of more than 8 bits, such as `(0, 4095)`. The default
                is the model's own.

        Other Args:
            calibrated (bool): Whether the probabilities are computed with the model's temperature.
            top (int): How many of the likeliest classes `Predictions.top` lists.
            reject_below (float): An image whose confidence is below this gets the label `None`.
            wanted_precision (float): The same, with the lowest calibrated threshold that the model's validation
                images show to make this fraction of the labels right.
            novelty (bool): Whether to score how unlike the trained classes each image is.

        Returns:
            The `labels`, `confidences` and `probabilities`, with a row for each image even if there is only one.
        """
        (found,) = predictions(self, images, Options(**options), *_reading(batch_size, pixel_range), at_once=True)
        return found

    def predict_batches(
        self, images: Any, *, batch_size: int = 64, pixel_range: Any = None, **options: Any
    ) -> Iterator[Predictions]:
        """As `predict`, but gives each batch's answers when they are ready, so that they need not fit in memory."""
        return predictions(self, images, Options(**options), *_reading(batch_size, pixel_range))

    def embed(self, images: Any, *, batch_size: int = 64, pixel_range: Any = None) -> NDArray[np.float32]:
        """Gives the backbone's pooled features, `[N, features]`. The arguments are those of `predict`.

        A file that cannot be read is named in a warning, and its row is NaN.
        """
        batches = outputs(self, images, lambda features: {"features": features}, *_reading(batch_size, pixel_range))
        return joined(batches)["features"]

    def evaluate(self, data: Any = None, keys: Mapping[str, Any] | None = None) -> Figures:
        """Measures the model on labelled images, as `fastdg evaluate` does.

        Args:
            data: The path of a folder or a table, anything that `fastdg.fit` takes as `data`, or a mapping of keys.
                The default is the run's own split.
            keys: Further `data.` keys, such as `{"data.rename": {"kitten": "cat"}}`, and `train.precision` or
                `train.micro_batch`.

        Returns:
            The figures. Images that the model was trained on are measured apart, as the set `trained`.
        """
        return evaluate_any(self, data, keys or {})

    def features(self, images: Tensor) -> Tensor:
        if not self.config.standardize and _has_values(images) and images.dtype != torch.uint8:
            _check_scale(images)
        return super().features(images)


def load(run: str | Path, device: str | torch.device = "cpu", precision: str = "auto") -> Model:
    """Loads a trained model, in eval mode.

    Args:
        run: A run's folder, or its `model.safetensors`.
        device: Where to put the model.
        precision: What `predict`, `embed` and `evaluate` compute in: `fp32`, `bf16` or `fp16`. The default is the
            run's own, or `fp32` on a device that has no instructions for that.
    """
    with torch.random.fork_rng(devices=[]):  # a new network draws its weights
        model = Model(ModelCard.read(run))
    model.precision = checked("train.precision", precision)
    return model.to(device)


def serve(run: Path, given: Settings) -> Model:
    """For a command: on the device and in the precision that its `train.` keys choose."""
    model, train = load(run), build({key: given[key] for key in HOW_TO_RUN if key in given}).train
    runtime = choose_runtime(replace(train, compile=False, cuda_graphs=False), began_in=model.card.precision)
    model.precision = runtime.precision
    return model.to(runtime.device)


def _reading(batch_size: int, pixel_range: Any) -> tuple[int, list[float] | None]:
    check_range("batch_size", batch_size, 1)
    return batch_size, checked(RANGE_KEY, np.asarray(pixel_range).tolist())


def _has_values(images: Tensor) -> bool:
    """Code that is being compiled, exported, traced or captured cannot read them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not isinstance(images, Tensor):  # type: ignore[attr-defined]
        return False
    is_captured = images.is_cuda and torch.cuda.is_current_stream_capturing()
    return bool(images.numel()) and not (is_captured or images.is_meta or torch._C._are_functorch_transforms_active())


def _check_scale(images: Tensor) -> None:
    least, most = torch.stack(images.detach().float().aminmax()).tolist()
    white = 1 if images.is_floating_point() else 255
    if least < LOWEST * white or most > HIGHEST * white:
        raise UserError(
            f"the images' values run from {least:.4g} to {most:.4g}, and the model takes uint8 or floats from 0 to 1. "
            "Scale them to that, and do not normalise them: the model does. Or call model.predict(images)."
        )
