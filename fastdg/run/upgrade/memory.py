"""An older model does not say which images it was trained on, so its split is made again."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastdg.common.errors import UserError
from fastdg.common.paths import user_path
from fastdg.config.checks import build
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.split import all_rows, split_index
from fastdg.data.synthetic import data_root
from fastdg.run.card import ModelCard
from fastdg.run.images import as_the_run_had_it


def remade_memory(card: ModelCard, at_hand: Index) -> Memory | None:
    """None if the model's images are neither at hand nor where they were."""
    config, found = build(card.keys), [at_hand]
    with suppress(UserError):
        found.append(build_index(data_root(config.data.root), config.data))
    is_retrained = card.retrained or "init_saw_validation" in card.init_caveats
    for index in found:
        for candidate in (index, _without_additions(index, card.domains_seen, config.data.targets, card.classes)):
            if own := as_the_run_had_it(candidate, config.data, card.path.parent, card.training):
                split = split_index(own, config.data, config.seed)
                split = split.for_retraining() if is_retrained else split
                return Memory.of(own, all_rows(split.train), all_rows(split.validation), with_signatures=True)
    if config.data.root and user_path(data_root(config.data.root)).resolve() == at_hand.root.resolve():
        # Its own folder has changed since, so it may have been trained on any image of those domains.
        return Memory.of(at_hand, at_hand.rows_of(card.domains_seen), all_rows({}), with_signatures=False)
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
