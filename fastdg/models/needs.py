"""The architecture and the size that a backbone's weights need, where a config asks for something near them."""

import json
import re
from contextlib import suppress
from typing import Any

from safetensors import SafetensorError, safe_open
from timm.models import get_pretrained_cfg, list_pretrained

from fastdg.common.errors import UserError
from fastdg.common.paths import user_path
from fastdg.common.text import parse_json
from fastdg.config.schema import ModelConfig, Size, as_shape
from fastdg.models.backbones import check_name

QUICK = "_quickgelu"


def suited_name(model: ModelConfig) -> str:
    """A name's tag gives the mean and the deviation, and its architecture the activation."""
    check_name(model.name)
    if model.init or not model.pretrained or not (published := get_pretrained_cfg(model.name)):
        return model.name
    architecture = model.name.partition(".")[0]
    name, mean, std = _recorded(model.pretrained) if isinstance(model.pretrained, str) else ("", [], [])
    is_known = name in list_pretrained() or ("." not in name and bool(name and get_pretrained_cfg(name)))
    is_its_own = name.partition(".")[0].replace(QUICK, "") == architecture.replace(QUICK, "")
    if is_its_own and is_known:
        return name
    if is_its_own and (mean, std) != (list(published.mean), list(published.std)):
        cards = {each: get_pretrained_cfg(each) for each in list_pretrained(f"{architecture}.*")}
        alike = [each for each, card in cards.items() if card and (list(card.mean), list(card.std)) == (mean, std)]
        if not alike:
            raise UserError(
                f"model.pretrained={model.pretrained} needs the mean {mean} and the deviation {std}, which no weights "
                f"of {architecture} in timm have. Fold them into the file's first layer, and move config.json away."
            )
        return alike[0]
    quick = {each.replace(QUICK, ""): each for each in list_pretrained(f"*{QUICK}*")}
    return quick.get(f"{architecture}.{published.tag}", model.name)


def suited_size(name: str, size: Size) -> Size:
    """The nearest that whole patches cover. A transformer would never see the rest of an edge."""
    if not (found := re.search(r"_patch(\d+)", name)):
        return size
    patch = int(found[1])
    height, width = (max(1, int(side / patch + 0.5)) * patch for side in as_shape(size))
    return height if height == width else [height, width]


def _recorded(file: str) -> tuple[str, list[float], list[float]]:
    """The model's name, mean and deviation, from fastdg's own metadata or from the config.json that timm saves."""
    path = user_path(file)
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError), safe_open(path, "np") as weights:
        card: Any = json.loads(weights.metadata()["preprocessing"])
        return weights.metadata()["model"], card["mean"], card["std"]
    with suppress(OSError, KeyError, TypeError, ValueError):
        saved = parse_json(path.with_name("config.json").read_bytes())
        card = saved["pretrained_cfg"]
        return f"{saved['architecture']}.{card.get('tag')}", list(card["mean"]), list(card["std"])
    return "", [], []
