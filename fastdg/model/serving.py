"""How a loaded model is run: on its own device, in its own precision, and on images that are read in its own way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdg.common.errors import TrainingError
from fastdg.config.schema import DataConfig
from fastdg.data.loading.stream import Stream
from fastdg.models.transforms.folding import fold_frozen_bn
from fastdg.run.model_file import SavedClassifier
from fastdg.runtime.device import Runtime
from fastdg.runtime.precision import DTYPES, is_native

M = TypeVar("M", bound=SavedClassifier)


def runtime_of(model: SavedClassifier, precision: str = "auto") -> Runtime:
    """`precision` comes before the model's own. Weights that a user has cast to half precision run in that."""
    device, stored = model.head.weight.device, model.card.precision
    cast = [name for name, dtype in DTYPES.items() if dtype == model.head.weight.dtype != torch.float32]
    wanted = (*cast, precision, model.precision, stored if is_native(stored, device) else "fp32")
    return Runtime(device, next(name for name in wanted if name != "auto"), compiled=False)


def stream_for(model: SavedClassifier, pixel_range: Any = None) -> Stream:
    """As in `read_with`, no image is doubted that is read with a user's range."""
    config = DataConfig(image_size=model.image_size, fit=model.fit, pixels=model.pixels)
    config.pixel_range = pixel_range or model.pixel_range
    config.backend = "auto" if model.head.weight.is_cuda and model.card.keys.get("data.backend") != "torch" else "torch"
    return Stream(config, 0 if pixel_range else model.dimmest, model.head.weight.device)


@contextmanager
def in_use(model: SavedClassifier) -> Iterator[None]:
    """In eval mode, on its own GPU and without TF32, as in training. All is put back afterwards."""
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        with torch.inference_mode(False), torch.cuda.device_of(model.head.weight), model.in_eval_mode():
            yield
    finally:
        convolutions.fp32_precision = before


def prepared(model: M) -> M:
    """A copy in the form in which training measured it."""
    copy = model.copy().float().eval()
    fold_frozen_bn(copy)
    return copy.to(memory_format=torch.channels_last)


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise TrainingError("the model gives values that are not finite. If it runs in fp16, try the precision fp32.")
    return values
