"""A saved model with labelled images to measure it on: its run's own split, or every image of other data."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdg.common.errors import UserError, listed
from fastdg.config import Config
from fastdg.config.checks import build, check_combination
from fastdg.config.presets import Settings
from fastdg.config.schema import DataConfig
from fastdg.config.sizing import RANGE_KEY
from fastdg.data.index import Index, Ints
from fastdg.data.index.building import build_index
from fastdg.data.index.vetting import refuse_doubts, vet
from fastdg.data.loading.loader import Loader, choose_backend
from fastdg.data.pixels import misreading
from fastdg.data.spelling import fold
from fastdg.data.split import Split, by_domain, fate_of_unseen, split_index
from fastdg.data.synthetic import data_root
from fastdg.data.wilds import TEST
from fastdg.data.wilds_split import wants_wilds_split
from fastdg.evaluation import Evaluator
from fastdg.evaluation.calibration import SOURCE_VALIDATION
from fastdg.model.predict import serve
from fastdg.models.classifier import Classifier
from fastdg.run import ModelCard
from fastdg.run.card import model_path
from fastdg.run.images import Stored, as_the_run_had_it
from fastdg.run.lineage import memory_of
from fastdg.runtime.device import Runtime

log = logging.getLogger(__name__)

HOW_TO_RUN = ("train.device", "train.precision", "train.micro_batch")
HOW_TO_READ = ("data.root", "data.layout", "data.encoding", "data.backend", "data.threads", "data.batch_per_domain")
CHOICE_OF_DOMAINS = ["data.sources", "data.target"]
OF_ONE_DATA_SET = ["data.layout", "data.columns", "data.parts", "data.legend", "data.group_pattern"]
OF_ONE_DATA_SET += ["data.encoding", "data.min_domain_size", "data.small_domains", *CHOICE_OF_DOMAINS]
OF_THE_MODEL = ("data.image_size", "data.fit", "data.multilabel", "data.balance")
ALL_IMAGES, TRAINED = "all images", "trained"


class Labelled(NamedTuple):
    model: Classifier
    runtime: Runtime
    config: Config
    index: Index  # type: ignore[assignment]  # a tuple's method of that name is not needed
    split: Split
    sets: dict[str, Mapping[str, Ints]]  # rows by domain


def labelled_data(run: Path, given: Settings, command: str) -> Labelled:
    for key in given:
        if not (key.startswith("data.") or key in HOW_TO_RUN) or key in OF_THE_MODEL:
            allowed = ", ".join(HOW_TO_RUN)
            raise UserError(f"{key} is fixed by the model. `{command}` takes other data keys, and {allowed}.")
    stored, trained_on = portable_settings(run)
    config = build(stored | given)
    model, runtime = serve(run, config.train)

    # A run that left WILDS's test set unmeasured has the same split as one that did not.
    asks_for_test = given.get("data.target") == TEST and config.data.split == "official"
    harmless = ["data.target"] if asks_for_test and wants_wilds_split(config.data) else []
    same_split = set(given) <= {*HOW_TO_RUN, *HOW_TO_READ, *harmless}
    index = own_index(run, config, trained_on, "data.root" in given) if same_split else None
    sets: dict[str, Mapping[str, Ints]]
    if index:
        split = split_index(index, config.data, config.seed, record=trained_on.get("split"))
        sets = {SOURCE_VALIDATION: split.validation, "target": split.target}
        if split.wilds:
            sets = {name: {name: rows} for name, rows in split.wilds.items()}
        elif trained_on["retrained"]:
            log.info("the model was retrained on its validation images, so they are not measured")
            del sets[SOURCE_VALIDATION]
    else:
        forgotten = OF_ONE_DATA_SET if "data.root" in given else CHOICE_OF_DOMAINS
        kept = {key: value for key, value in stored.items() if key not in forgotten}
        config = build(kept | {"data.min_overlap": 0} | given)
        check_combination(config)
        index, split = _every_image(config, model.classes)
        if model.dimmest is not None and (why := misreading(index, RANGE_KEY in given)):
            raise UserError(why)
        split, trained = _without_the_trained(run, index, split, config.data.copies)
        sets = {ALL_IMAGES: split.target, TRAINED: trained}
    return Labelled(model, runtime, config, index, split, {name: parts for name, parts in sets.items() if parts})


def portable_settings(run: Path) -> tuple[Settings, Stored]:
    """The keys that made the model's split, without a loader that this machine may lack, and its `training`."""
    card = ModelCard.read(run)
    return {key: value for key, value in card.keys.items() if (key, value) != ("data.backend", "dali")}, card.training


@contextmanager
def evaluator(
    config: Config, index: Index, split: Split, runtime: Runtime, model: Classifier
) -> Iterator[tuple[Evaluator, Loader]]:
    domains = config.data.domains_in_step(max(1, len(split.train)))
    at_once = 2 * (config.train.micro_batch or config.data.batch_per_domain * domains)
    with closing(Loader(choose_backend(config.data.backend), index, config.data, at_once, runtime.device)) as loader:
        yield Evaluator(index, split, loader, at_once, runtime, thresholds=model.thresholds), loader


def own_index(run: Path, config: Config, trained_on: Stored, may_be_other: bool) -> Index | None:
    """The run's own index, or None if these are other images, on which its split would mean nothing."""
    try:
        index = build_index(data_root(config.data.root), config.data)
    except UserError:
        if may_be_other:  # without the run's target, for example
            return None
        raise
    if own := as_the_run_had_it(index, config.data, model_path(run).parent, trained_on):
        return own
    if not may_be_other:
        log.warning("the images in %s are no longer those of the run, so its split is not used", index.root)
    return None


def _without_the_trained(run: Path, index: Index, split: Split, copies: str | None) -> tuple[Split, dict[str, Ints]]:
    """Also gives those, by domain: the images that the model was trained on, their near-copies and their groups."""
    if (memory := memory_of(ModelCard.read(run), index)) is None:
        log.warning("this older model does not say what it was trained on. Any such image here will flatter it")
        return split, {}
    is_trained = memory.has_trained_on(index, np.arange(len(index.files)), copies)
    if is_trained.any():
        message = "the model was trained on %s of these images, or on copies of them. They are the set '%s'"
        log.info(message, f"{is_trained.sum():,}", TRAINED)
    return replace(split, target=by_domain(index, ~is_trained)), by_domain(index, is_trained)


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
