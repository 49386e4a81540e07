"""What a saved model has seen, for a run that starts from it and for the commands that measure it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastdg.common.errors import UserError, listed
from fastdg.common.paths import user_path
from fastdg.config.checks import build
from fastdg.config.schema import ModelConfig
from fastdg.data.caveats import Caveat
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.split import Split, all_rows, split_index
from fastdg.data.synthetic import data_root
from fastdg.run.images import as_the_run_had_it
from fastdg.run.model_file import is_fastdg_model, model_path, stored_classes, stored_origin, training_settings
from fastdg.run.run_folder import RunFolder


def starting_model(model: ModelConfig) -> str | None:
    """The model of fastdg's own that a run starts from, in whole or with its backbone alone."""
    if isinstance(model.pretrained, str) and is_fastdg_model(model.pretrained):
        return model.pretrained
    return model.init


def domains_seen(run: str) -> list[str]:
    """Those that a model was trained on, or any model that it started from. An older one's folder may say."""
    origin = stored_origin(run)
    if "domains_seen" not in origin:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return list(json.loads(RunFolder(model_path(run).parent).result.read_bytes())["sources"])
    return list(origin.get("domains_seen", []))


def memory_of(run: str, at_hand: Index) -> Memory | None:
    """An older model has none, so its split is made again, if its images can be found. None if they cannot."""
    if "memory" in (origin := stored_origin(run)):
        return Memory.of_json(origin["memory"])
    keys, stored = training_settings(run)
    config, seen, found = build(keys), domains_seen(run), [at_hand]
    with suppress(UserError):
        found.append(build_index(data_root(config.data.root), config.data))
    is_retrained = stored.get("retrained") or "init_saw_validation" in origin.get("init_caveats", {})
    for index in found:
        for candidate in (index, _without_additions(index, seen, config.data.targets, stored_classes(run))):
            if own := as_the_run_had_it(candidate, config.data, model_path(run).parent, stored):
                split = split_index(own, config.data, config.seed)
                split = split.for_retraining() if is_retrained else split
                return Memory.of(own, all_rows(split.train), all_rows(split.validation), with_signatures=True)
    if config.data.root and user_path(data_root(config.data.root)).resolve() == at_hand.root.resolve():
        # Its own folder has changed since, so it may have been trained on any image of those domains.
        return Memory.of(at_hand, at_hand.rows_of(seen), all_rows({}), with_signatures=False)
    return None


def _without_additions(index: Index, sources: list[str], targets: list[str], classes: list[str]) -> Index:
    is_known = np.array([set(index.classes_in(label)) <= set(classes) for label in index.classes])[index.label]
    is_kept = np.isin(index.domains, targets)[index.domain] | (np.isin(index.domains, sources)[index.domain] & is_known)
    if not is_kept.any():
        return index
    kept = index.without(dict.fromkeys(np.flatnonzero(~is_kept).tolist(), ""))
    has_domain = np.isin(index.domains, [*sources, *targets])
    domains = np.array(index.domains)[has_domain].tolist()
    return replace(kept, domains=domains, domain=(has_domain.cumsum(dtype=np.int32) - 1)[kept.domain])


def of_start(run: str, memory: Memory | None, index: Index, split: Split) -> Iterator[Caveat]:
    """What data.copies has not kept out of the figures, or cannot."""
    seen, target = domains_seen(run), all_rows(split.target) if split.wilds else index.rows_of(split.target)
    how = ""
    if targets := [name for name in split.target if name in seen]:
        how = f"trained on a domain called {listed(targets)}, as the target is"
    elif memory and memory.has_trained_on(index, target, None).any():
        how = "trained on images of the target, under another name"
    elif split.target and stored_origin(run).get("saw_unlabelled"):
        how = "adapted to unlabelled images, which may be the target's"
    if how:
        yield Caveat("init_saw_target", f"The starting model was {how}.")

    flatters = "They flatter source validation and the calibration"
    if memory and (count := memory.has_trained_on(index, all_rows(split.validation), None).sum()):
        text = f"The starting model was trained on {count:,} validation images. {flatters}"
        yield Caveat("init_saw_validation", f"{text}. data.copies=near keeps them in training.")
    elif not memory and (shared := [name for name in split.validation if name in seen]):
        text = f"The starting model was trained on {listed(shared)}, and does not say on which images"
        yield Caveat("init_saw_validation", f"{text}. {flatters} if they are held out here.")
