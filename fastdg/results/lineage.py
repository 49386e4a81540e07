"""What the model of `model.init` has seen, and how a new run avoids validating on that."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fastdg.common.errors import listed
from fastdg.config import Config
from fastdg.config.presets import Settings
from fastdg.data.caveats import Caveat
from fastdg.data.index import Index
from fastdg.data.split import Split, source_domains
from fastdg.results.images import Images, Stored, fingerprint, saw_the_same
from fastdg.results.model_file import model_path, stored_classes, stored_origin
from fastdg.results.run_folder import RunFolder

SPLIT_KEYS = ("data.split", "data.holdout", "data.sources", "data.target", "data.added")


def domains_seen(run: str) -> list[str]:
    """Those that a model was trained on, or any model that it started from. An older one's folder may say."""
    origin = stored_origin(run)
    if "domains_seen" not in origin:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return list(json.loads(RunFolder(model_path(run).parent).result.read_bytes())["sources"])
    return list(origin.get("domains_seen", []))


def keys_that_keep_the_split(run: str, index: Index, config: Config) -> Settings:
    """With these, the domains and classes that the model knows are split as they were for it, if that can be done."""
    earlier = stored_origin(run).get("keys", {})
    sources = source_domains(index, config.data)
    classes = index.classes_of(np.flatnonzero(np.isin(index.domains, sources)[index.domain]))
    new_domains, new_classes = set(sources) - set(domains_seen(run)), set(classes) - set(stored_classes(run))
    if earlier.get("data.split") != config.data.split or config.data.split != "stratified":
        return {}
    if new_domains == set(sources) or new_classes == set(classes):
        return {}
    added = [name for name in earlier.get("data.added") or () if name in (*sources, *classes)]
    return {"data.holdout": earlier["data.holdout"], "data.added": added + sorted(new_domains | new_classes) or None}


def of_init(config: Config, split: Split, images: Images) -> Iterator[Caveat]:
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
    theirs = {key: origin.get("keys", {}).get(key) for key in ours}
    is_kept = ours == theirs and saw_the_same([origin, images.fingerprints])
    is_kept = is_kept or _only_adds(ours, theirs, split, seen, images, origin)
    is_tainted = origin.get("retrained") or "init_saw_validation" in origin.get("init_caveats", {})
    if (shared := [name for name in split.train if name in seen]) and (is_tainted or not is_kept):
        yield Caveat(
            "init_saw_validation",
            f"model.init was trained on {listed(shared)} with another split, so it may have seen validation images. "
            "They would flatter source validation and the calibration.",
        )


def _only_adds(
    ours: dict[str, Any], theirs: dict[str, Any], split: Split, seen: list[str], images: Images, origin: Stored
) -> bool:
    """Whether the data, without what `data.added` adds to it, is the earlier model's data with the same split."""
    added, added_before = ours["data.added"] or [], theirs["data.added"] or []
    new = set(added[len(added_before) :])
    if not new or added[: len(added_before)] != added_before or set(split.train) - new != set(seen):
        return False
    targets = theirs["data.target"] or []
    had = {*seen, *([targets] if isinstance(targets, str) else targets)}
    digests = {}
    for name, digest in images.digests["contents"].items():
        domain, _, label = name.partition("/")
        if (domain in had or not label) and not new & set(images.index.classes_in(label)):
            digests[name] = digest
    is_split_alike = all(ours[key] == theirs[key] for key in ("seed", "data.split", "data.holdout"))
    return is_split_alike and fingerprint(digests) == origin.get("content_fingerprint")
