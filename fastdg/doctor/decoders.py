"""Which decoder takes each kind of file, and whether its crops are Pillow's."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.loading.requests import Request
from fastdg.data.loading.resident import ResidentLoader
from fastdg.data.photos import photo
from fastdg.doctor import OUTPUT
from fastdg.doctor.findings import Finding, Status, Verdict, guarded
from fastdg.runtime.device import Runtime

MOST_ERROR = {"cpu": 1, "cuda": 2}  # grey levels, on average. nvJPEG's transform is not libjpeg's
BOX = 33, 17, 351, 390  # odd, so that it cuts through a JPEG's blocks
SIDE = 224
TURNED = Image.Exif()
TURNED[ExifTags.Base.Orientation] = 6
KINDS: dict[str, tuple[str, str, dict[str, Any]]] = {  # each with its ending, its mode and Pillow's options
    "JPEG 4:2:0": ("jpg", "RGB", {"subsampling": "4:2:0"}),
    "JPEG 4:4:4": ("jpg", "RGB", {"subsampling": "4:4:4"}),
    "progressive JPEG": ("jpg", "RGB", {"progressive": True}),
    "grey JPEG": ("jpg", "L", {}),
    "turned JPEG": ("jpg", "RGB", {"exif": TURNED}),
    "CMYK JPEG": ("jpg", "CMYK", {}),
    "PNG": ("png", "RGB", {}),
    "WebP": ("webp", "RGB", {}),
}


def check(runtime: Runtime, folder: Path) -> Iterator[Finding]:
    os.environ["DALI_NVIMGCODEC_LOG_LEVEL"] = "4"  # then it names the decoders that it tries
    (images := folder / "data" / "class").mkdir(parents=True)
    picture = photo(600, 450, np.random.default_rng(0))
    for number, (ending, mode, options) in enumerate(KINDS.values()):
        picture.convert(mode).save(images / f"{number}.{ending}", **options)
    index, backend = build_index(images.parent), choose_backend("auto")
    with closing(Loader(backend, index, DataConfig(image_size=SIDE), 1, runtime.device)) as loader:
        if loader.name == "dali":
            yield Finding("DALI", "ok", "runs use it")
        else:
            why = "it cannot start" if backend == "dali" else "it cannot be imported"
            yield Finding("DALI", "off", f"{why}, so runs use the torch loader")
        for row, kind in enumerate(KINDS):
            yield guarded(f"decoder, {kind}", _decoder, loader, row, folder / OUTPUT)
        yield guarded("resident images", _resident, loader)


def _decoder(loader: Loader, row: int, log: Path) -> Verdict:
    rows = np.array([row])
    is_meant_for_gpu = bool(loader.on_gpu(rows)[0])
    start = log.stat().st_size
    error = _error(loader, row)
    # Of its decoders, only the GPU's batched one leaves no line.
    tried = re.findall(r"(\w+_decoder) process #", log.read_bytes()[start:].decode(errors="replace"))
    on_gpu = bool(loader.on_gpu(rows)[0]) and all(each.startswith("nvjpeg") for each in tried[-1:])
    decoder = "Pillow"
    if loader.is_fast(rows)[0]:
        decoder = f"DALI's {tried[-1] if tried else 'batched nvJPEG'}" if loader.name == "dali" else "nvJPEG"
    text = f"{decoder} on the {'GPU' if on_gpu else 'CPU'}"
    if is_meant_for_gpu and not on_gpu:
        return _judged(f"{text}, though it should be on the GPU", error, loader.device, "failed")
    return _judged(text, error, loader.device)


def _resident(loader: Loader) -> Verdict:
    if loader.device.type == "cpu":
        return "off", "a CPU decodes at every step"
    resident = ResidentLoader(loader, np.arange(len(KINDS)))
    error = max(_error(resident, row) for row in range(len(KINDS)))
    return _judged("crops are cut on the GPU", error, loader.device)


def _error(loader: Loader | ResidentLoader, row: int) -> float:
    left, top, width, height = BOX
    with Image.open(loader.index.path(row)) as image:
        crop = ImageOps.exif_transpose(image).convert("RGB").crop((left, top, left + width, top + height))
    expected = np.asarray(crop.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32)
    (loaded,) = loader.load([Request(np.array([row]), np.array([BOX]))])
    return float(np.abs(loaded.images[0].cpu().permute(1, 2, 0).numpy() - expected).mean())


def _judged(text: str, error: float, device: torch.device, otherwise: Status = "ok") -> Verdict:
    status = otherwise if error < MOST_ERROR[device.type] else "wrong"
    return status, f"{text}, {error:.2f} grey levels from Pillow"
