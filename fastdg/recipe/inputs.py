"""All that a run knows before it trains: its images, their split, and a value for every key that was `auto`."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastdg.common.errors import UserError
from fastdg.common.paths import user_path
from fastdg.config import Config
from fastdg.config.sizing import RANGE_KEY, with_keys
from fastdg.data.caveats import Caveat, of_data, warn_of
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index
from fastdg.data.index.building import build_index
from fastdg.data.index.vetting import refuse_doubts, vet
from fastdg.data.pixels import dimmest_of, misreading
from fastdg.data.split import Split, all_rows, say_which
from fastdg.data.synthetic import data_root
from fastdg.recipe.auto import before_the_data, pixel_range_for, settle
from fastdg.recipe.auto.pace import Pace
from fastdg.recipe.bank import Bank
from fastdg.run import Run
from fastdg.run.images import Images, with_lost_files
from fastdg.run.lineage import memory_of, of_start, starting_model
from fastdg.run.run_folder import RunFolder
from fastdg.runtime.ranks import Ranks

log = logging.getLogger(__name__)

Result = dict[str, Any]  # what result.json holds


@dataclass(frozen=True)
class Inputs:
    config: Config  # with every `auto` sized for the data
    folder: RunFolder
    index: Index
    split: Split
    images: Images
    caveats: list[Caveat]  # those that are known before training
    inherited: Memory | None  # what the model that it starts from has seen
    finished: Result | None  # if its folder already holds this very run
    pace: Pace
    bank: Bank | None  # if it has a teacher

    @property
    def for_checkpoints(self) -> dict[str, Any]:
        return self.images.digests | {"split": self.split.record} | ({"bank": self.bank.digest} if self.bank else {})

    def seen(self) -> dict[str, Any]:
        """What the model will have been trained on, for its file."""
        split, near = self.split, self.config.data.copies == "near"
        index, trained = self.index, all_rows(split.train)
        if self.bank:
            index, trained = self.bank.index, np.append(trained, self.bank.unlabelled)
        memory = Memory.of(index, trained, all_rows(split.validation), with_signatures=near)
        seen: dict[str, Any] = {**self.images.fingerprints, "domains_seen": list(split.train), "split": split.record}
        seen["memory"] = (memory.after(self.inherited) if self.inherited else memory).as_json()
        if not misreading(self.index, bool(self.config.data.pixel_range)):  # a run of an earlier release may have
            seen["dimmest"] = dimmest_of(self.index, all_rows(split.train))
        model = self.config.model
        seen["published"] = [model.name] if model.pretrained is True and not model.init else []
        if start := starting_model(self.config):
            seen["published"] = (
                None if start.published is None else [*dict.fromkeys(seen["published"] + start.published)]
            )
            seen["domains_seen"] = sorted({*split.train, *start.domains_seen})
            seen["saw_unlabelled"] = start.saw_unlabelled or bool(self.config.distill.unlabelled)
            seen["teacher"] = start.name if self.bank else None
            seen["init_caveats"] = {each.kind: each.text for each in self.caveats if each.kind.startswith("init_")}
        return seen


def find_inputs(config: Config, ranks: Ranks) -> Inputs:
    """It writes nothing in the run's folder, and refuses one that holds another run."""
    folder = RunFolder(user_path(str(config.out)))
    begun = ranks.from_first(lambda: folder.begun(config))
    config = before_the_data(config, begun)
    if not config.unsized:
        ranks.from_first(lambda: folder.finished_result(config))  # refuses other keys before the wait for an index
    index = ranks.from_first(lambda: _checked_index(config, folder, is_new=not begun))
    if index.pixel_range != config.data.pixel_range:
        config = with_keys(config, {RANGE_KEY: index.pixel_range})
        config.chosen = (*config.chosen, RANGE_KEY)
    start = ranks.from_first(lambda: starting_model(config))
    memory = ranks.from_first(lambda: memory_of(start, index) if start else None)
    if bank := Bank(config, index, ranks) if config.distill.teacher else None:
        ranks.from_first(lambda: folder.check_bank(bank.digest))
    config, split, pace = settle(config, index, memory, begun, ranks, bank)
    _check_selection(config, index, split)
    images = Images(index, config.data)
    caveats = of_data(index, split) + (bank.caveats() if bank else [])
    caveats += ranks.from_first(lambda: list(of_start(start, memory, index, split) if start else ()))
    warn_of(caveats)
    if config.train.record_target and not split.target:
        log.warning("train.record_target has no effect, since there is no data.target")
    if finished := ranks.from_first(lambda: folder.finished_result(config, images)):
        further = "Choose" if config.tied_to_length else "Raise train.steps to go on, or choose"
        log.info("%s already holds this run, finished. %s another `out`", folder.path, further)
        if ranks.first and Run(folder.path).is_outdated:
            log.warning(
                "%s has been corrected since this run. For today's, choose another `out`", config.objective.name
            )
    elif config.data.split == "official":
        say_which(split)
    return Inputs(config, folder, index, split, images, caveats, memory, finished, pace, bank)


def _check_selection(config: Config, index: Index, split: Split) -> None:
    if config.train.select_by == "worst_region" and index.region is None:
        raise UserError("train.select_by=worst_region needs FMoW's regions, and this data has none. Try worst_domain.")
    if config.train.retrain and split.wilds:
        raise UserError(
            "train.retrain=true would train on WILDS's OOD validation set, which only selects. Set it to false."
        )


def _checked_index(config: Config, folder: RunFolder, is_new: bool) -> Index:
    """A run that has begun goes on reading its data as it did."""
    index = with_lost_files(build_index(data_root(config.data.root), config.data), folder.path)
    vet(index, config.data)
    if is_new:
        refuse_doubts(index, config.data)
        index = replace(index, pixel_range=pixel_range_for(config, index))
        if why := misreading(index, bool(config.data.pixel_range)):
            raise UserError(why)
    return index
