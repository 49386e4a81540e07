"""What a student learns from: images and views of them, each with the teacher's answer (Hinton et al., 2015).

A view follows from its file's content and its number, so only the answers need to be stored, as in FKD (Shen and Xing,
ECCV 2022). They lie in the cache of features, where the teacher's own probe has often left those of the sources.
"""

import hashlib
import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fastdg.augment.views import Views
from fastdg.common.errors import TrainingError, UserError, counted, listed
from fastdg.common.paths import user_path
from fastdg.common.quiet import silenced
from fastdg.common.tracking import tracked, untracked
from fastdg.config import Config
from fastdg.config.sizing import with_keys
from fastdg.data.caveats import Caveat
from fastdg.data.copies import distinct_rows, has_copy_among
from fastdg.data.frame import Frame
from fastdg.data.index import Index, Ints
from fastdg.data.layouts.walk import image_paths
from fastdg.data.loading.batches import Batch
from fastdg.data.loading.loader import Loader, Source, choose_backend
from fastdg.data.loading.requests import Request, whole_boxes
from fastdg.data.loading.sampling import chances, random_boxes
from fastdg.data.split import Split, all_rows, source_domains
from fastdg.data.stratified import in_turns
from fastdg.evaluation import Evaluator
from fastdg.evaluation.features import StoredFeatures, made_by
from fastdg.models.inference import for_inference
from fastdg.recipe.probe_views import WHOLE, WHOLE_SHARE, ViewLoader
from fastdg.run import ModelCard
from fastdg.run.model_file import SavedClassifier, pretrained_digest, weights_digest
from fastdg.runtime.device import choose_runtime
from fastdg.runtime.randomness import Purpose, generator
from fastdg.runtime.ranks import Ranks

log = logging.getLogger(__name__)

VIEWS = 4  # of each image, unless distill.answers asks for more
MOST_VALUES = 2**27  # answers times classes or features
TIME_SHARE = 0.4
FEWEST_PER_CLASS = 5
BATCH, ROUND = {"cpu": 16, "cuda": 128}, {"cpu": 32, "cuda": 2048}  # images. The clock is read after each round
UNLABELLED_SHARE = 0.5  # of a step


class Bank:
    """Its entries are every whole image, then the first view of each, and so on. `index` has the unlabelled last."""

    def __init__(self, config: Config, index: Index, ranks: Ranks) -> None:
        self.card, self._ranks, self._labelled = ModelCard.read(str(config.distill.teacher)), ranks, len(index.files)
        for key in ("pixels", "multilabel"):
            if getattr(config.data, key) != (theirs := getattr(self.card, key)):
                raise UserError(f"data.{key} must be the teacher's, which is {str(theirs).lower()}.")
        self.index = ranks.from_first(lambda: _with_unlabelled(index, config, self.card))
        self.unlabelled = np.arange(self._labelled, len(self.index.files))
        contents = np.sort(self.index.headers["content"][self.unlabelled]).tobytes()
        self.digest = hashlib.sha256(weights_digest(self.card.path).encode() + contents).hexdigest()[:16]
        self._rows = np.zeros(0, np.int64)  # of the index, for each entry
        self._views, self._answers = self._rows, torch.zeros(0)

    def caveats(self) -> list[Caveat]:
        if not (len(self.unlabelled) or self.card.saw_unlabelled):
            return []
        who = "The student has" if len(self.unlabelled) else "The student's teacher has"
        text = f"{who} learnt from images of a new domain. On that domain, its figures do not show generalization."
        return [Caveat("saw_unlabelled", text)]

    def fill(self, config: Config, split: Split, end: float = math.inf) -> int:
        """Asks the teacher, and gives the number of entries. If that is auto, it takes a share of the time to `end`."""
        if len(self._rows):
            return len(self._rows)
        if split.classes != self.card.classes:
            odd = sorted({*split.classes} ^ {*self.card.classes})
            raise UserError(f"the sources and the teacher must have the same classes, and differ in {listed(odd)}.")
        now = self._ranks.from_first
        is_auto, rows, teacher = "distill.answers" in config.unsized, self._in_order(split), SavedClassifier(self.card)
        most = MOST_VALUES // max(len(split.classes), teacher.head.pooled)
        wanted = min(len(rows) * (1 + VIEWS), most) if is_auto else config.distill.answers
        stop_at = now(lambda: time.monotonic() + TIME_SHARE * (end - time.monotonic())) if is_auto else math.inf
        parts, asked = [], 0
        with closing(self._answered(teacher, config, split, rows, wanted)) as rounds:
            for asked, *part in rounds:
                parts.append(part)
                if asked >= FEWEST_PER_CLASS * len(split.classes) and now(time.monotonic) > stop_at:
                    break
        self._rows, self._views, answers = map(np.concatenate, zip(*parts, strict=True))
        self._answers = torch.from_numpy(answers)
        if asked < len(rows):
            more = "train.minutes" if is_auto else "distill.answers"
            log.info(
                "the teacher has seen %s of the %s images. For all, raise %s", f"{asked:,}", f"{len(rows):,}", more
            )
        return asked

    def _in_order(self, split: Split) -> Ints:
        """Any first part has as many unlabelled images as sources, for as long as both last."""
        sources, contents = in_turns(self.index, all_rows(split.train)), self.index.headers["content"]
        unlabelled = self.unlabelled[contents[self.unlabelled].argsort()]
        turns = np.concatenate([np.arange(len(sources)), np.arange(len(unlabelled))])
        rows: Ints = np.concatenate([sources, unlabelled])[turns.argsort(kind="stable")]
        return rows

    def _answered(
        self, teacher: SavedClassifier, config: Config, split: Split, rows: Ints, wanted: int
    ) -> Generator[tuple[int, Ints, Ints, NDArray[np.float32]]]:
        """For each round: the entries asked so far, and the rows, views and answers of those that can be read."""
        with silenced():  # the student's trainer gives the same warnings
            runtime = choose_runtime(replace(config.train, compile=False, cuda_graphs=False), self._ranks)
        config = with_keys(config, {"data.image_size": teacher.image_size, "data.fit": teacher.fit})
        digest, size, step = pretrained_digest(teacher), BATCH[runtime.device.type], ROUND[runtime.device.type]
        teacher.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network, width = for_inference(teacher, runtime, size).features, teacher.head.pooled
        loader = Loader(choose_backend(config.data.backend), self.index, config.data, size, runtime.device)
        key = made_by(teacher.config, digest, loader.name, runtime, config.data)
        views = Views(config, runtime, runtime.ranks.shard(size))
        with closing(loader), tracked("asking the teacher", wanted, "images") as advance:
            for first in range(0, wanted, len(rows)):
                source = ViewLoader(loader, self.index, views, view := first // len(rows) - 1)
                computing = Evaluator(self.index, split, source, size, runtime).through(network)
                more = [] if view == WHOLE else [[source.drawn_by, {}]]
                stored = replace(computing, loader=StoredFeatures(computing.loader, self.index, width, key + more))
                for start in range(0, count := min(len(rows), wanted - first), step):
                    with untracked():
                        read, features = stored.features(part := rows[start : min(count, start + step)], width)
                    with torch.no_grad():
                        answers = teacher.task.probabilities(teacher.head(features) / config.distill.temperature)
                    advance(len(part))
                    yield first + start + len(part), read, np.full(len(read), view), answers.cpu().numpy()

    def batches(self, config: Config, loader: Source, views: Views, steps: range) -> Iterator[Batch]:
        """A whole image gets a new crop each time. A step's own views then go on top, as in any run."""
        data, cumulative, seed = config.data, self._chances(config).cumsum(), config.training_seed
        shard, frame = self._ranks.shard(data.batch_per_domain), Frame.of(data.image_size, data.fit)

        def entries_of(step: int) -> Ints:
            draws = generator(seed, step, Purpose.FILES).random(shard.total) * cumulative[-1]
            return np.asarray(np.searchsorted(cumulative[:-1], draws, side="right"))

        def request_of(step: int) -> tuple[Request, Ints]:
            entries, rng = entries_of(step), generator(seed, step, Purpose.CROPS)
            sizes = self.index.size[rows := self._rows[entries]]
            boxes = (
                random_boxes(sizes, config.augment.crop_area, rng, frame) if config.augment.crop else whole_boxes(sizes)
            )
            return Request(rows, boxes)[shard.rows], self._views[entries][shard.rows]

        loaded = ViewLoader(loader, self.index, views, WHOLE).load_numbered(map(request_of, steps))
        for step in steps:
            with tracked("waiting for data"):
                _, images, failed = next(loaded)
            answers = self._answers[entries_of(step)[shard.rows]]
            if failed:
                if not (read := sorted({*range(len(images))} - {*failed})):
                    raise TrainingError("no file of a step can be read. Once they can, the same command resumes.")
                images[failed], answers[failed] = images[read[0]].clone(), answers[read[0]].clone()
            yield Batch(step, images, answers, torch.zeros(len(images), dtype=torch.long), shard)
        next(loaded, None)  # a loader that has run to its end can be used again

    def _chances(self, config: Config) -> NDArray[np.float64]:
        """Of each entry. As in a probe, an image's views together count as much as it does."""
        rows, which, sizes = np.unique(self._rows, return_inverse=True, return_counts=True)
        is_source, of_rows = rows < self._labelled, np.zeros(len(rows))
        of_rows[is_source] = (1 - UNLABELLED_SHARE) * chances(
            self.index, rows[is_source], config.data.balance == "classes"
        )
        of_rows[~is_source] = UNLABELLED_SHARE / max(1, int((~is_source).sum()))
        views = (sizes - 1)[which]
        within = np.where(self._views == WHOLE, np.where(views, WHOLE_SHARE, 1), (1 - WHOLE_SHARE) / views.clip(min=1))
        found: NDArray[np.float64] = of_rows[which] * within
        return found


def _with_unlabelled(index: Index, config: Config, card: ModelCard) -> Index:
    """A copy of a source's image is left out, since it may be one that validates."""
    if not config.distill.unlabelled:
        return index
    from fastdg.data.loading.stream import Stream  # which no other run needs

    paths = image_paths(list(map(user_path, config.distill.unlabelled)))
    found = Stream(config.data, card.dimmest, torch.device("cpu")).index_of(paths)
    rows, sources = (
        distinct_rows(found, np.arange(len(found.files)))[0],
        index.rows_of(source_domains(index, config.data)),
    )
    every = index.with_unlabelled(list(found.files), found.headers)
    is_source = has_copy_among(
        every, len(index.files) + rows, sources, "near" if config.data.copies == "near" else "identical"
    )
    if not len(rows := rows[~is_source]):
        raise UserError("the unlabelled images are all among the sources, which need not be named. Leave them out.")
    log.info("learning from %s too. The student will have seen their domain", counted(len(rows), "unlabelled image"))
    return index.with_unlabelled([found.files[row] for row in rows], found.headers[rows])
