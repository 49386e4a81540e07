"""The model that `fastdg.load` gives."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked_by
from fastdg.config.checks import build, checked
from fastdg.config.presets import Settings
from fastdg.model.decision import Options
from fastdg.model.evaluate import Figures, evaluate_any
from fastdg.model.labelled import HOW_TO_RUN
from fastdg.model.predictions import Predictions, answers, joined, outputs, ranked
from fastdg.progress import show_work
from fastdg.run import ModelCard
from fastdg.run.model_file import SavedClassifier
from fastdg.runtime.device import choose_runtime
from fastdg.runtime.driver import check_card, has_gpu

LOWEST, HIGHEST = -0.5, 2.0  # of floats that are meant to run from 0 to 1. A resize or noise may overshoot


class Model(SavedClassifier):
    """A trained model: an `nn.Module` that can also predict, embed and evaluate.

    Calling it takes RGB images `[N, 3, H, W]` of its own size, as floats from 0 to 1 or as uint8. It normalises them
    and gives logits. It refuses values on another scale, such as floats from 0 to 255 or normalised ones.

    Its methods do all the preprocessing. They use its current weights, and leave it as it was. They run on a GPU if
    there is one, unless `fastdg.load` was given another device. A mistake in what they are given raises a `UserError`.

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

    seeks_gpu = False

    def predict(
        self, images: Any, *, batch_size: int = 64, pixel_range: Any = None, progress: bool = True, **options: Any
    ) -> Predictions:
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
            progress: Whether to show the progress of long work.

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
        batches = answers(self.placed(), images, Options.of(options), batch_size, pixel_range)
        return ranked(joined(batches, "predicting", progress), self, options.get("top") or 1)

    def predict_batches(
        self, images: Any, *, batch_size: int = 64, pixel_range: Any = None, **options: Any
    ) -> Iterator[Predictions]:
        """As `predict`, but gives one batch's answers at a time. It reads up to 16 batches ahead."""
        batches = answers(self.placed(), images, Options.of(options), batch_size, pixel_range)
        return (ranked(columns, self, options.get("top") or 1) for columns in batches)

    def embed(
        self, images: Any, *, batch_size: int = 64, pixel_range: Any = None, progress: bool = True
    ) -> NDArray[np.float32]:
        """Gives the backbone's pooled features, `[N, features]`. The arguments are those of `predict`.

        A file that cannot be read is named in a warning, and its row is NaN.
        """
        batches = outputs(self.placed(), images, lambda features: {"features": features}, batch_size, pixel_range)
        return joined(batches, "embedding", progress)["features"]

    def evaluate(self, data: Any = None, keys: Mapping[str, Any] | None = None, *, progress: bool = True) -> Figures:
        """Measures the model on labelled images, as `fastdg evaluate` does.

        Args:
            data: The path of a folder or a table, anything that `fastdg.fit` takes as `data`, or a mapping of keys.
                The default is the run's own split.
            keys: Further `data.` keys, such as `{"data.rename": {"kitten": "cat"}}`, and `train.precision` or
                `train.micro_batch`.
            progress: As for `predict`.

        Returns:
            The figures. Images that the model was trained on are measured apart, as the set `trained`.
        """
        with tracked_by(show_work) if progress else nullcontext():
            return evaluate_any(self.placed(), data, keys or {})

    def features(self, images: Tensor) -> Tensor:
        if isinstance(images, np.ndarray | Image) or (isinstance(images, Tensor) and images.ndim != 4):
            raise UserError("calling the model takes a tensor [N, 3, H, W]. For other images, call model.predict.")
        if not self.config.standardize and _has_values(images) and images.dtype != torch.uint8:
            _check_scale(images)
        return super().features(images)

    def placed(self) -> Self:
        """The module itself stays on the CPU, where a caller's own tensors are."""
        if not (self.seeks_gpu and self.head.weight.is_cpu and has_gpu()):
            return self
        check_card(device := torch.device("cuda", torch.cuda.current_device()))
        with torch.inference_mode(False):
            return self.copy().to(device)


def load(run: str | Path, device: str | torch.device = "auto", precision: str = "auto") -> Model:
    """Loads a trained model, in eval mode.

    Args:
        run: A run's folder, or its `model.safetensors`.
        device: Where to put the model, and to run its methods. With `auto` it lies on the CPU, and if there is a GPU,
            each call of `predict`, `embed` or `evaluate` copies it there.
        precision: What `predict`, `embed` and `evaluate` compute in: `fp32`, `bf16` or `fp16`. The default is the
            run's own, or `fp32` on a device that has no instructions for that.
    """
    if str(device).startswith("cuda") and not has_gpu():
        raise UserError(f'the device is {device}, but torch finds no CUDA device. Check the driver, or give "cpu".')
    with torch.random.fork_rng(devices=[]):  # a new network draws its weights
        model = Model(ModelCard.read(run))
    model.precision, model.seeks_gpu = checked("train.precision", precision), device == "auto"
    return model if model.seeks_gpu else model.to(device)


def serve(run: Path, given: Settings) -> Model:
    """For a command: on the device and in the precision that its `train.` keys choose."""
    model, train = load(run, "cpu"), build({key: given[key] for key in HOW_TO_RUN if key in given}).train
    runtime = choose_runtime(replace(train, compile=False, cuda_graphs=False), began_in=model.card.precision)
    model.precision = runtime.precision
    return model.to(runtime.device)


def _has_values(images: Tensor) -> bool:
    """Code that is being compiled, exported, traced or captured cannot read them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not isinstance(images, Tensor):  # type: ignore[attr-defined, no-untyped-call]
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
