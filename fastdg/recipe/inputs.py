"""A run's data: finds it, loads it, and keeps the account of the files that are left out."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.config.sizing import RANGE_KEY, with_keys
from fastdg.data.caveats import Caveat, of_data, warn_of
from fastdg.data.copies.memory import Memory
from fastdg.data.index import Index, Ints
from fastdg.data.index.building import build_index
from fastdg.data.index.vetting import refuse_doubts, vet
from fastdg.data.loading.bad_files import BadFiles
from fastdg.data.loading.batches import Batch, TrainingLoader, training_batches
from fastdg.data.loading.cache import CachedLoader
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.resident import RESIDENT, SOURCES, ResidentLoader, choose_resident
from fastdg.data.pixels import dimmest_of, misreading
from fastdg.data.split import Split, all_rows
from fastdg.data.synthetic import data_root
from fastdg.data.wilds import ID_TEST, ID_VAL
from fastdg.engine.trainer import Trainer
from fastdg.evaluation import Evaluation, Evaluator
from fastdg.evaluation.calibration import SOURCE_VALIDATION, Calibration, calibrate
from fastdg.evaluation.criterion import Criterion
from fastdg.evaluation.features import Network, StoredFeatures
from fastdg.models.inference import for_inference
from fastdg.models.transforms.cutting import POOLED
from fastdg.recipe.auto import pixel_range_for, settle
from fastdg.run.images import Images
from fastdg.run.lineage import memory_of, of_start, starting_model
from fastdg.run.run_folder import Begun, RunFolder
from fastdg.run.skipped import lost_on_the_way, read_skipped, write_skipped
from fastdg.runtime.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    config: Config  # with every `auto` sized for the data
    folder: RunFolder
    index: Index
    split: Split
    images: Images
    caveats: list[Caveat]  # those that are known before training
    inherited: Memory | None  # what the model that it starts from has seen

    def seen(self) -> dict[str, Any]:
        """What the model will have been trained on, for its file."""
        split, near = self.split, self.config.data.copies == "near"
        memory = Memory.of(self.index, all_rows(split.train), all_rows(split.validation), with_signatures=near)
        seen: dict[str, Any] = {**self.images.fingerprints, "domains_seen": list(split.train), "split": split.record}
        seen["memory"] = (memory.after(self.inherited) if self.inherited else memory).as_json()
        if not misreading(self.index, bool(self.config.data.pixel_range)):  # a run of an earlier release may have
            seen["dimmest"] = dimmest_of(self.index, all_rows(split.train))
        if start := starting_model(self.config.model):
            seen["domains_seen"] = sorted({*split.train, *start.domains_seen})
            seen["saw_unlabelled"] = start.saw_unlabelled
            seen["init_caveats"] = {each.kind: each.text for each in self.caveats if each.kind.startswith("init_")}
        return seen


def find_inputs(config: Config, folder: RunFolder, begun: Begun | None, ranks: Ranks) -> Inputs:
    index = ranks.from_first(lambda: _checked_index(config, folder, is_new=not begun))
    if index.pixel_range != config.data.pixel_range:
        config = with_keys(config, {RANGE_KEY: index.pixel_range})
        config.chosen = (*config.chosen, RANGE_KEY)
    start = ranks.from_first(lambda: starting_model(config.model))
    memory = ranks.from_first(lambda: memory_of(start, index) if start else None)
    config, split = settle(config, index, memory, begun, ranks)
    _check_selection(config, index, split)
    images = Images(index, config.data)
    caveats = of_data(index, split)
    caveats += ranks.from_first(lambda: list(of_start(start, memory, index, split) if start else ()))
    warn_of(caveats)
    if config.train.record_target and not split.target:
        log.warning("train.record_target has no effect, since there is no data.target")
    return Inputs(config, folder, index, split, images, caveats, memory)


def _check_selection(config: Config, index: Index, split: Split) -> None:
    if config.train.select_by == "worst_region" and index.region is None:
        raise UserError("train.select_by=worst_region needs FMoW's regions, and this data has none. Try worst_domain.")
    if config.train.retrain and split.wilds:
        raise UserError(
            "train.retrain=true would train on WILDS's OOD validation set, which only selects. Set it to false."
        )


def _checked_index(config: Config, folder: RunFolder, is_new: bool) -> Index:
    """A run that has begun goes on reading its data as it did."""
    index = build_index(data_root(config.data.root), config.data).with_places(lost_on_the_way(folder.skipped))
    vet(index, config.data)
    if is_new:
        refuse_doubts(index, config.data)
        index = replace(index, pixel_range=pixel_range_for(config, index))
        if why := misreading(index, bool(config.data.pixel_range)):
            raise UserError(why)
    return index


class Loaders:
    """Training's loader is a few batches ahead when an evaluation begins, so evaluation has its own."""

    def __init__(
        self,
        inputs: Inputs,
        trainer: Trainer,
        backend: str,
        for_step: int,
        check_signals: Callable[[], None],
        stack: ExitStack,
    ) -> None:
        """`for_step` is the bytes to leave free for a training step, and `stack` closes the loaders."""
        config, index, runtime = inputs.config.data, inputs.index, trainer.runtime
        self._inputs, self._ranks, self._check_signals = inputs, runtime.ranks, check_signals
        bad = BadFiles(index, config)
        self.skipped = SkippedFiles(bad, runtime.ranks, inputs.folder if runtime.ranks.first else None)
        stack.callback(self.skipped.write)  # when there are too many, the list is what the user needs

        def open_loader(name: str, size: int) -> Loader:
            return stack.enter_context(closing(Loader(name, index, config, size, runtime.device, bad)))

        self._images = open_loader(backend, trainer.inference_batch)
        self._sources = np.concatenate(list(inputs.split.train.values()))
        self._training: TrainingLoader
        if not trainer.steps_left:
            self._training = self._images
        elif choose_resident(config, index, self._sources, runtime, for_step):
            self._training = ResidentLoader(self._images, self._sources, check_signals)
        else:
            self._training = open_loader(self._images.name, len(trainer.shard))
        self.is_resident = runtime.ways.taken.get(SOURCES) == RESIDENT
        self._trainer, frozen = trainer, trainer.frozen
        self._evaluator = Evaluator(index, inputs.split, self._images, trainer.inference_batch, runtime, check_signals)
        self._of_images = self._evaluator
        if frozen:
            self._evaluator = self._stored(frozen) if frozen.cuts.end == POOLED else self._of_images.through(frozen)
        cache_bytes = None if config.cache_gb is None else config.cache_gb * 1e9
        criterion = Criterion(inputs.config.train.select_by, inputs.config.train.full_weight_at)
        cache = CachedLoader(self._evaluator.loader, cache_bytes, for_step)
        self._cached = replace(self._evaluator, loader=cache, criterion=criterion)
        model = frozen.above(trainer.final_model) if frozen else trainer.final_model
        self._model = for_inference(model, runtime, trainer.inference_batch)

    @property
    def backend(self) -> str:
        """DALI may give way at any time."""
        return self._training.name if isinstance(self._training, Loader) else self._images.name

    def decoded_on(self) -> dict[str, int]:
        """How many of the run's files the GPU decodes, and how many the CPU."""
        split = self._inputs.split
        every = [self._sources, *split.validation.values(), *split.target.values(), *split.wilds.values()]
        others = np.setdiff1d(np.concatenate(every), self._sources)
        on_gpu = int(self._images.on_gpu(others).sum())
        if isinstance(self._training, Loader) and not self.is_resident:
            on_gpu += int(self._training.on_gpu(self._sources).sum())
        return {"gpu": on_gpu, "cpu": len(others) + len(self._sources) - on_gpu}

    def batches(self, steps: range) -> Iterator[Batch]:
        """Between two steps is where a signal can stop the run."""
        inputs = self._inputs
        for batch in training_batches(inputs.config, inputs.index, inputs.split, self._training, steps, self._ranks):
            yield batch
            self._check_signals()

    def validate(self, thresholds: Sequence[float] | None = None) -> Evaluation:
        return replace(self._cached, thresholds=thresholds)(self._model, self._inputs.split.validation)

    def record_target(self) -> dict[str, Any]:
        """Leave-one-domain-out selection needs each held-out domain's accuracy at every evaluation."""
        target = self._inputs.split.target
        if not (target and self._inputs.config.train.record_target):
            return {}
        return {"target_by_domain": self._cached(self._model, target).by_domain}

    def calibrate(self) -> Calibration:
        rows = np.concatenate(list(self._inputs.split.validation.values()))
        return calibrate(self._cached, self._model.features, self._trainer.final_model.head, rows, SOURCE_VALIDATION)

    def measure_on_target(self, thresholds: Sequence[float] | None) -> Evaluation | None:
        target = self._inputs.split.target
        return replace(self._evaluator, thresholds=thresholds)(self._model, target) if target else None

    def measure_in_distribution(self) -> dict[str, Evaluation]:
        """WILDS's two sets from the training domains, where the run has them. They have no say in anything."""
        sets = {name: rows for name, rows in self._inputs.split.wilds.items() if name in (ID_VAL, ID_TEST)}
        return {name: self._evaluator(self._model, {name: rows}) for name, rows in sets.items()}

    def pooled_features(self, rows: Ints) -> tuple[Ints, Tensor]:
        """The rows that can be read, and their features. Call it only before the backbone has trained."""
        trainer, evaluator = self._trainer, self._evaluator
        if not isinstance(evaluator.loader, StoredFeatures):
            whole = for_inference(trainer.final_model, trainer.runtime, trainer.inference_batch)
            evaluator = self._stored(whole.features)
        return evaluator.features(rows, trainer.final_model.head.in_features)

    def _stored(self, network: Network) -> Evaluator:
        trainer, model, data = self._trainer, self._inputs.config.model, self._inputs.config.data
        made_by: list[object] = [model.name, model.standardize, trainer.pretrained, self._images.name]
        made_by += [trainer.runtime.precision, trainer.runtime.device_name()]
        made_by += [data.image_size, data.fit, data.pixels, data.pixel_range]
        computing, width = self._of_images.through(network), trainer.final_model.head.in_features
        return replace(computing, loader=StoredFeatures(computing.loader, self._inputs.index, width, made_by))


class SkippedFiles:
    def __init__(self, bad: BadFiles, ranks: Ranks, folder: RunFolder | None) -> None:
        self.bad, self.ranks, self.folder = bad, ranks, folder
        self.lines = read_skipped(folder.skipped) if folder else {}
        self._shared = 0
        self._add([{"path": file.path, "reason": file.reason} for file in bad.index.skipped])

    def collect(self) -> None:
        """Every rank must call it: each has met its own."""
        for reasons in self.ranks.from_each(dict(list(self.bad.reasons.items())[self._shared :])):
            self.bad.merge(reasons)
        self._shared = len(self.bad.reasons)
        self.write()

    def write(self) -> None:
        index = self.bad.index
        found = self.bad.reasons.items()
        self._add([{"path": index.files[row], "reason": why, "place": index.place_of(row)} for row, why in found])

    def _add(self, lines: list[dict[str, Any]]) -> None:
        new = {line["path"]: line for line in lines if line.keys() - self.lines.get(line["path"], {}).keys()}
        self.lines |= new
        if new and self.folder:
            write_skipped(self.folder.skipped, self.lines)
