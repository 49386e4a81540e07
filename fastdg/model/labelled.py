"""A saved model with labelled images to measure it on: its run's own split, or every image of other data."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastdg.common.errors import UserError, listed
from fastdg.config import Config
from fastdg.config.checks import build, check_combination
from fastdg.config.presets import Settings
from fastdg.config.schema import DataConfig
from fastdg.config.sizing import RANGE_KEY
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index, Ints
from fastdg.data.index.building import build_index
from fastdg.data.index.vetting import refuse_doubts, vet
from fastdg.data.loading.bad_files import BadFiles
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.pixels import misreading
from fastdg.data.spelling import fold
from fastdg.data.split import Split, all_rows, by_domain, fate_of_unseen, split_index
from fastdg.data.synthetic import data_root
from fastdg.data.wilds import TEST
from fastdg.data.wilds_split import wants_wilds_split
from fastdg.evaluation import Evaluator
from fastdg.evaluation.calibration import SOURCE_VALIDATION
from fastdg.model.serving import in_use, prepared, runtime_of
from fastdg.models.inference import Plain, for_inference
from fastdg.run import ModelCard
from fastdg.run.images import as_the_run_had_it
from fastdg.run.lineage import memory_of
from fastdg.run.model_file import SavedClassifier

log = logging.getLogger(__name__)

HOW_TO_RUN = ("train.device", "train.precision", "train.micro_batch")
HOW_TO_READ = ("data.root", "data.layout", "data.encoding", "data.backend", "data.threads", "data.batch_per_domain")
CHOICE_OF_DOMAINS = ["data.sources", "data.target"]
OF_ONE_DATA_SET = ["data.layout", "data.columns", "data.parts", "data.legend", "data.group_pattern"]
OF_ONE_DATA_SET += ["data.encoding", "data.min_domain_size", "data.small_domains", *CHOICE_OF_DOMAINS]
OF_A_TABLE = ("data.columns", "data.integer_labels")
OF_THE_MODEL = ("data.image_size", "data.fit", "data.multilabel", "data.balance")
ALL_IMAGES, TRAINED = "all images", "trained"

Sets = dict[str, Mapping[str, Ints]]  # rows by domain


class Labelled(NamedTuple):
    model: SavedClassifier  # a copy, whose weights `network` follows
    network: Plain
    evaluator: Evaluator
    sets: Sets
    config: DataConfig
    bad: BadFiles


@contextmanager
def labelled(model: SavedClassifier, given: Settings, command: str, sources_only: bool = False) -> Iterator[Labelled]:
    """With `sources_only`, a run whose data has changed still keeps its target out, unless other data is named."""
    for key in given:
        if not (key.startswith("data.") or key in HOW_TO_RUN) or key in OF_THE_MODEL:
            allowed = ", ".join(HOW_TO_RUN)
            raise UserError(f"{key} is fixed by the model. `{command}` takes other data keys, and {allowed}.")
    # This machine may lack the run's loader.
    stored = {key: value for key, value in model.card.keys.items() if (key, value) != ("data.backend", "dali")}
    config, index, split, sets = _own_data(model.card, stored, given) or _other_data(model, stored, given)
    if sources_only and "data.root" not in given and ALL_IMAGES in sets:
        is_source = np.isin(index.domains, model.card.domains_seen)[index.domain]
        sets = {name: by_domain(index, (rows := all_rows(own))[is_source[rows]]) for name, own in sets.items()}
    data, runtime = config.data, runtime_of(model, config.train.precision)
    size = 2 * (config.train.micro_batch or data.batch_per_domain * data.domains_in_step(max(1, len(split.train))))
    with in_use(model), closing(Loader(choose_backend(data.backend), index, data, size, runtime.device)) as loader:
        evaluator = Evaluator(index, split, loader, size, runtime, thresholds=model.thresholds)
        copy, sets = prepared(model), {name: parts for name, parts in sets.items() if parts}
        yield Labelled(copy, for_inference(copy, runtime, size), evaluator, sets, data, loader.bad)


def _own_data(card: ModelCard, stored: Settings, given: Settings) -> tuple[Config, Index, Split, Sets] | None:
    """None if these are other images, or are chosen otherwise, so that the run's split would mean nothing."""
    config = build(stored | given)
    harmless = [key for key in OF_A_TABLE if given.get(key) == stored.get(key)]
    if given.get("data.target") == TEST and config.data.split == "official" and wants_wilds_split(config.data):
        harmless.append("data.target")  # a run that left WILDS's test set unmeasured has the same split
    if not set(given) <= {*HOW_TO_RUN, *HOW_TO_READ, *harmless}:
        return None
    try:
        found = build_index(data_root(config.data.root), config.data)
    except UserError:
        if "data.root" in given:  # other data may lack the run's target, for example
            return None
        raise
    if not (index := as_the_run_had_it(found, config.data, card.path.parent, card.training)):
        if "data.root" not in given:
            log.warning("the images in %s are no longer those of the run, so its split is not used", found.root)
        return None
    split = split_index(index, config.data, config.seed, record=card.split)
    sets: Sets = {SOURCE_VALIDATION: split.validation, "target": split.target}
    if split.wilds:
        sets = {name: {name: rows} for name, rows in split.wilds.items()}
    elif card.retrained:
        log.info("the model was retrained on its validation images, so they are not measured")
        del sets[SOURCE_VALIDATION]
    has_learnt_more = card.training.get("saw_labels") or (card.teacher and card.saw_unlabelled)
    if has_learnt_more and (memory := memory_of(card, index)):
        sets = _with_taught_apart(sets, index, memory, config.data.copies)
    return config, index, split, sets


def _with_taught_apart(sets: Sets, index: Index, memory: Memory, copies: str | None) -> Sets:
    """`adapt --labels` or `distill` may have taught the model some of the images that its run held out."""
    held_out = all_rows({name: all_rows(parts) for name, parts in sets.items()})
    taught = held_out[memory.has_trained_on(index, held_out, copies)]
    others = {
        name: {domain: left for domain, rows in parts.items() if len(left := rows[~np.isin(rows, taught)])}
        for name, parts in sets.items()
    }
    return {**others, TRAINED: by_domain(index, taught)}


def _other_data(model: SavedClassifier, stored: Settings, given: Settings) -> tuple[Config, Index, Split, Sets]:
    """Sets apart the images that the model was trained on, with their near-copies and their groups."""
    forgotten = OF_ONE_DATA_SET if "data.root" in given else CHOICE_OF_DOMAINS
    kept = {key: value for key, value in stored.items() if key not in forgotten}
    config = build(kept | {"data.min_overlap": 0} | given)
    check_combination(config)
    index, split = _every_image(config, model.classes)
    if model.dimmest is not None and (why := misreading(index, RANGE_KEY in given)):
        raise UserError(why)
    if (memory := memory_of(model.card, index)) is None:
        log.warning("this older model does not say what it was trained on. Any such image here will flatter it")
        return config, index, split, {ALL_IMAGES: split.target}
    is_trained = memory.has_trained_on(index, np.arange(len(index.files)), config.data.copies)
    if is_trained.any():
        message = "the model was trained on %s of these images, or on copies of them. They are the set '%s'"
        log.log(logging.WARNING if is_trained.all() else logging.INFO, message, f"{is_trained.sum():,}", TRAINED)
    split = replace(split, target=by_domain(index, ~is_trained))
    return config, index, split, {ALL_IMAGES: split.target, TRAINED: by_domain(index, is_trained)}


def _every_image(config: Config, classes: list[str]) -> tuple[Index, Split]:
    data = deepcopy(config.data)
    if data.targets or data.sources:  # either names the domains to measure
        data.sources = [*data.targets, *(data.sources or ())]
        data.target = None
    known = {fold(name): number for number, name in enumerate(classes)}
    index = _index_for(data, set(known))
    vet(index, data)
    refuse_doubts(index, data, known=classes)
    names = index.classes_of()
    numbers = {name: known[fold(name)] for name in names if fold(name) in known}
    if unseen := [name for name in names if name not in numbers]:
        if not numbers:
            raise UserError(
                f"the model knows none of these classes: {listed(unseen)}. It knows {listed(classes)}. "
                f"Map them with data.rename.{unseen[0]}=NAME, and so on."
            )
        log.warning("the model does not know the classes %s: %s", listed(unseen), fate_of_unseen(index))
    return index, Split.of_every_image(index, classes, numbers)


def _index_for(data: DataConfig, known: set[str]) -> Index:
    """If all the images are of one class, that folder's name is the same everywhere, and is a class nonetheless."""
    root = data_root(data.root)

    def as_one_class() -> Index | None:
        with suppress(UserError):
            index = build_index(root, replace(data, layout="domainbed"))
            if data.layout == "auto" and len(index.classes) == 1 and fold(index.classes[0]) in known:
                return index
        return None

    try:
        index = build_index(root, data)
    except UserError:
        if one_class := as_one_class():  # its domains were taken for classes, so a chosen one was not found
            return one_class
        raise
    if index.layout == "single" and not known & set(map(fold, index.classes_of())):
        return as_one_class() or index
    return index
