"""Loaders that give what a network makes of the images: features, or logits."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastdg.common.paths import cache_folder
from fastdg.config.schema import DataConfig, ModelConfig
from fastdg.data.index import Index
from fastdg.data.index.storage import load_arrays, save_arrays
from fastdg.data.loading.loader import Loaded, Source
from fastdg.data.loading.requests import Request
from fastdg.runtime.device import Runtime
from fastdg.runtime.transfer import upload

log = logging.getLogger(__name__)

Network = Callable[[Tensor], Tensor]

IMAGES_IN_A_FILE = 4096  # so a job that is killed loses no more than that


def made_by(model: ModelConfig, digest: str, decoder: str, runtime: Runtime, data: DataConfig) -> list[object]:
    """For `StoredFeatures` of whole images. `digest` is that of the backbone's weights."""
    how = [decoder, runtime.precision, runtime.device_name()]
    return [model.name, model.standardize, digest, *how, data.image_size, data.fit, data.pixels, data.pixel_range]


class FeatureLoader:
    def __init__(self, loader: Source, network: Network, size: int | None) -> None:
        """With a `size`, a shorter batch is padded. Its shape would be tuned anew, and one image compiled anew."""
        self.loader, self.device, self.network, self.size = loader, loader.device, network, size

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        for request, inputs, failed in self.loader.load(requests):
            if self.size and len(inputs) < self.size:
                inputs = F.pad(inputs, (0, 0) * (inputs.ndim - 1) + (0, self.size - len(inputs)))
            yield Loaded(request, self.network(inputs)[: len(request.rows)], failed)


class StoredFeatures:
    """Keeps whole images' pooled features on disk, by each file's content, so that a sweep computes each one once."""

    def __init__(self, loader: Source, index: Index, width: int, key: object) -> None:
        """`key` holds all that the features depend on, other than the files and the libraries."""
        self.loader, self.device, self._contents = loader, loader.device, index.headers["content"]
        name = ascii([str(index.root), key, version("torch"), version("timm")])
        self._folder = cache_folder() / "features" / hashlib.sha256(name.encode()).hexdigest()[:24]
        self._blank = np.zeros(width, np.float32)
        self._known: dict[int, NDArray[np.float32]] = {}
        self._unsaved: list[int] = []
        self._is_writable = True
        for path in sorted(self._folder.glob("*.npz")):
            if stored := load_arrays(path):
                self._known |= zip(stored["contents"].tolist(), stored["features"], strict=True)
            else:
                log.info("%s does not match its checksum, so its features are computed again", path)
                with suppress(OSError):  # another job may have removed it
                    path.unlink()

    def load(self, requests: Iterable[Request]) -> Iterator[Loaded]:
        pairs = [(request, self._unknown(request)) for request in requests]
        computed = self.loader.load(unknown for _, unknown in pairs if len(unknown.rows))
        try:
            for request, unknown in pairs:
                if len(unknown.rows):
                    self._add(next(computed))
                contents = self._contents[request.rows].tolist()
                features = np.stack([self._known.get(content, self._blank) for content in contents])
                failed = [place for place, content in enumerate(contents) if content not in self._known]
                yield Loaded(request, upload(features, self.device), failed)
            next(computed, None)  # a loader that has run to its end can be used again
        finally:
            self._save()

    def _unknown(self, request: Request) -> Request:
        is_new = [content not in self._known for content in self._contents[request.rows].tolist()]
        return Request(request.rows[is_new], request.boxes[is_new])

    def _add(self, loaded: Loaded) -> None:
        features = loaded.images.float().cpu().numpy()
        for place, content in enumerate(self._contents[loaded.request.rows].tolist()):
            if place not in loaded.failed:
                self._known[content] = features[place].copy()
                self._unsaved.append(content)
        if len(self._unsaved) >= IMAGES_IN_A_FILE:
            self._save()

    def _save(self) -> None:
        contents, self._unsaved = self._unsaved, []
        if contents and self._is_writable:
            path = self._folder / f"{hashlib.sha256(repr(contents).encode()).hexdigest()[:32]}.npz"
            features = np.stack([self._known[content] for content in contents])
            self._is_writable = save_arrays(path, contents=np.array(contents, np.int64), features=features)
