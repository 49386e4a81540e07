"""`model.init`: a new classifier that starts as a trained one, head included."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from fastdg.common.errors import UserError, listed
from fastdg.config import Config
from fastdg.config.schema import ModelConfig
from fastdg.data.caveats import Caveat
from fastdg.data.spelling import fold
from fastdg.data.split import Split
from fastdg.models.classifier import Classifier
from fastdg.results.images import saw_the_same
from fastdg.results.model_file import load, model_path, stored_origin
from fastdg.results.run_folder import RunFolder

log = logging.getLogger(__name__)

SPLIT_KEYS = ("data.split", "data.holdout", "data.sources", "data.target")


def with_initial_backbone(settings: ModelConfig) -> ModelConfig:
    """The earlier model's file is read as any weights are, so timm can resize a ViT's position embedding."""
    return replace(settings, pretrained=str(model_path(settings.init))) if settings.init else settings


def classifier_from_run(config: Config, classes: list[str]) -> Classifier:
    settings, data = config.model, config.data
    earlier = load(str(settings.init))
    needed = {
        "model.name": (earlier.config.name, settings.name),
        "model.feature_scale": (earlier.config.feature_scale, settings.feature_scale),
    }
    if keys := [f"{key}={'null' if old is None else old}" for key, (old, new) in needed.items() if old != new]:
        raise UserError(f"model.init={settings.init} is another kind of model. To go on from it, set {' '.join(keys)}.")
    model = Classifier(with_initial_backbone(settings), classes, data.image_size, "model.init")
    size = str(earlier.image_size).replace(" ", "")
    if model.head.in_features != earlier.head.in_features:
        raise UserError(f"the head of model.init={settings.init} needs data.image_size={size}.")
    for name in ("image_size", "fit", "pixels", "pixel_range", "multilabel"):
        if (old := getattr(earlier, name)) != getattr(data, name):
            log.warning("model.init was trained with data.%s=%s, and this run has %s", name, old, getattr(data, name))
    _copy_head(earlier, model)
    return model


@torch.no_grad()
def _copy_head(earlier: Classifier, model: Classifier) -> None:
    """A new class starts as the mean of the old ones, so that at first it takes no image from them."""
    # Two classes may fold alike if data.rename kept them apart, so the exact name comes first.
    by_name = {name: row for row, name in enumerate(earlier.classes)}
    by_fold = {fold(name): row for name, row in by_name.items() if name not in model.classes}
    rows = {name: row for name in model.classes if (row := by_name.get(name, by_fold.get(fold(name)))) is not None}
    if not rows:
        log.warning("model.init knows none of these classes, so its head is not used. It knows %s", listed([*by_name]))
        return
    for ours, theirs in zip(model.head.parameters(), earlier.head.parameters(), strict=True):
        for number, name in enumerate(model.classes):
            ours[number] = theirs[rows[name]] if name in rows else theirs.mean(dim=0)
    new = [name for name in model.classes if name not in rows]
    log.info(
        "model.init gives the head %d of its %d classes. New: %s", len(rows), len(model.classes), listed(new) or "none"
    )
    if lost := [name for name, row in by_name.items() if row not in rows.values()]:
        log.warning("the new model will not know %s, since this data has no image of them", listed(lost))


def domains_seen(run: str) -> list[str]:
    """Those that a model was trained on, or any model that it started from. An older one's folder may say."""
    origin = stored_origin(run)
    if "domains_seen" not in origin:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return list(json.loads(RunFolder(model_path(run).parent).result.read_bytes())["sources"])
    return list(origin.get("domains_seen", []))


def of_init(config: Config, split: Split, fingerprints: Mapping[str, str]) -> Iterator[Caveat]:
    """Domains are compared by name, which is all that a model records of them."""
    if not (run := config.model.init):
        return
    origin, seen = stored_origin(run), domains_seen(run)
    if targets := [name for name in split.target if name in seen]:
        yield Caveat(
            "init_saw_target", f"model.init was trained on a domain called {listed(targets)}, as the target is."
        )
    elif split.target and origin.get("saw_unlabelled"):
        yield Caveat("init_saw_target", "model.init was adapted to unlabelled images, which may be the target's.")
    ours = {key: getattr(config.data, key.removeprefix("data.")) for key in SPLIT_KEYS} | {"seed": config.seed}
    is_same_split = ours.items() <= origin.get("keys", {}).items() and saw_the_same([origin, fingerprints])
    if (shared := [name for name in split.train if name in seen]) and (not is_same_split or origin.get("retrained")):
        text = f"model.init was trained on {listed(shared)} with another split, so it may have seen validation images."
        yield Caveat("init_saw_validation", text)
