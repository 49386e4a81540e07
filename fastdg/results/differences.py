"""What makes a run another run: its keys. `images.py` does the same for its data."""

from collections.abc import Mapping
from typing import Any

from fastdg.config.checks import KEYS
from fastdg.config.sizing import AUTO, AUTO_KEYS

# These say where and how fast a run computes, not what. A resumed job may need others, on another node.
MAY_CHANGE = frozenset(
    {"out", "data.root", "data.backend", "data.threads", "data.cache_gb"}
    | {"data.layout", "data.strict", "data.bad_limit", "data.min_overlap"}
    | {"train.steps", "train.checkpoint_every", "train.micro_batch", "train.profile", "train.tensorboard"}
    | {"train.device", "train.compile", "train.cuda_graphs", "train.reuse_scoring", "train.wandb", "hooks.callbacks"}
)


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """A key that the old run's release did not have had its default's effect, which `auto` then keeps."""
    old = {
        key: AUTO if new.get(key) == AUTO and key in AUTO_KEYS else item.default for key, item in KEYS.items()
    } | dict(old)
    changed = [key for key in new if key not in MAY_CHANGE and old[key] != new[key]]
    return "; ".join(f"{key}={old[key]} there, {new[key]} here" for key in changed)
