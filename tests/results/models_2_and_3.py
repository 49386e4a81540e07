"""Models in formats 2 and 3 as they were released, built with none of fastdg's code. These recipes never change."""

import json

from safetensors.torch import save_file

from tests.results.format_1 import CLASSES, numbers, selected_weights

KEYS = {"seed": 0, "data.root": "/gone", "data.split": "stratified", "data.holdout": 0.2, "data.target": None}
TRAINING = {"data_fingerprint": "0" * 16, "content_fingerprint": "1" * 16, "domains_seen": ["rain", "sun"]}
TRAINING |= {"initial_weights": "2" * 16, "retrained": False, "precision": "fp32", "live_bn": False}


def _save(path, weights, number, preprocessing, **more):
    preprocessing |= {"pixels": "viewer", "resize": "bilinear", "mean": [0.5] * 3, "std": [0.25] * 3}
    keys = KEYS | {f"data.{name}": preprocessing[name] for name in ("image_size", "fit", "pixels")}
    described = {"fastdg_format": number, "step": 2, "classes": CLASSES, "feature_scale": None, "multilabel": False}
    described |= {"training": TRAINING | {"keys": keys}, "preprocessing": preprocessing, **more}
    metadata = {name: json.dumps(value) for name, value in described.items()}
    save_file(weights, path, metadata | {"format": "pt", "model": "digits_cnn"})
    return weights


def format_2(path):
    """A padded rectangle, with a range for deep images."""
    return _save(path, selected_weights(), 2, {"image_size": [16, 24], "fit": "pad", "pixel_range": [0.0, 4095.0]})


def format_3(path):
    """Two backbones, on standardised images."""
    one = {name: value for name, value in selected_weights().items() if not name.startswith("fc.")}
    weights = {f"first.{name}": value for name, value in one.items()}
    weights |= {f"second.{name}": -value for name, value in one.items()}
    weights |= {"fc.weight": numbers((2, 128), 1), "fc.bias": numbers((2,), 2)}
    return _save(path, weights, 3, {"image_size": 16, "fit": "squash", "standardize": True}, backbones=2)
