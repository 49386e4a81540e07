"""Brings a finished run back to life, with some of its images, for the figures that need a model."""

from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastdg.augment.views import Views
from fastdg.common.errors import UserError
from fastdg.data.index.building import build_index
from fastdg.data.loading.batches import Batch
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.split import split_index
from fastdg.data.synthetic import data_root
from fastdg.methods.dcaug import SCORERS, DCAug, reward, select_views
from fastdg.models.classifier import Classifier, domain_model_config
from fastdg.models.transforms.tuning import tune
from fastdg.report.runs import Entry
from fastdg.run import ModelCard
from fastdg.run.checkpoints import tensors_under
from fastdg.run.images import as_the_run_had_it
from fastdg.run.initial import with_initial_backbone
from fastdg.run.model_file import SavedClassifier, pretrained_digest
from fastdg.run.run_folder import RunFolder
from fastdg.runtime.device import Runtime
from fastdg.runtime.precision import use_true_fp32
from fastdg.runtime.randomness import torch_seed
from fastdg.runtime.ranks import ALONE

AT_ONCE = 32  # images


class Probe:
    def __init__(self, run: Entry) -> None:
        self.run, self.config, self.folder = run, run.config, RunFolder(run.folder)
        self.device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        if self.config.data.multilabel:
            raise UserError("this figure needs one class for each image.")
        use_true_fp32()
        card = ModelCard.read(run.folder)
        index = build_index(data_root(str(card.keys["data.root"])), self.config.data)
        if not (own := as_the_run_had_it(index, self.config.data, run.folder, card.training)):
            raise UserError(f"the images in {index.root} are no longer those of the run.")
        self.index = own
        self.split = split_index(self.index, self.config.data, self.config.seed, record=card.split)

    @cached_property
    def views(self) -> Views:
        if any(key != "hooks.loss" for key, _ in self.config.hooks_in_use):
            raise UserError("a report does not run a user's own operation or reward.")
        return Views(self.config, Runtime(self.device, "fp32", compiled=False), ALONE.shard(AT_ONCE))

    @cached_property
    def model(self) -> Classifier:
        """The selected one."""
        return SavedClassifier(ModelCard.read(self.run.folder)).to(self.device)

    @cached_property
    def dcaug(self) -> DCAug | None:
        """With the student and the teacher of the last step."""
        config, models = self.config, {}
        if config.dcaug.reward == "none":
            return None
        if not (checkpoint := self.folder.checkpoints.newest() or self.folder.scorers.newest()):
            raise UserError(f"{self.run.folder} has no checkpoint, which holds the student and the teacher.")
        for scorer in SCORERS[config.dcaug.reward]:
            if scorer.subject == "label":
                settings, classes = config.model, self.split.classes
            else:
                settings, classes = domain_model_config(config), list(self.split.train)
            # A checkpoint holds no frozen weights, so those come from where the run had them.
            torch.manual_seed(torch_seed(config.seed, step=0))
            pretrained = settings.tune != "all" and with_initial_backbone(settings).pretrained
            model = Classifier(replace(settings, pretrained=pretrained), classes, config.data.image_size)
            if scorer.subject == "label" and self.model.head.layout:  # as a DomainBed class may give it
                model.head = deepcopy(self.model.head)
            tune(model, config.lora)
            if model.frozen_tensors and pretrained_digest(model) != checkpoint.values["pretrained"]:
                raise UserError(f"model.pretrained={pretrained} no longer gives the weights that the run began with.")
            model.load_moving_state(tensors_under(f"{scorer.subject}/{scorer.part}/", checkpoint.tensors))
            models[scorer] = model.to(self.device).eval()
        return DCAug(models, config.dcaug.lam, config.dcaug.per_sample)

    def batches(self, part: str, count: int) -> list[Batch]:
        """The same `count` images of "train", "validation" or "target" for every run with this seed."""
        pools = getattr(self.split, part)
        rows = np.random.default_rng(0).permutation(np.concatenate(list(pools.values())))
        rows = rows[self.split.label[rows] >= 0][:count]
        number_of = {domain: number for number, own in enumerate(pools.values()) for domain in self.index.domain[own]}
        batches = []
        with closing(Loader("torch", self.index, self.config.data, AT_ONCE, self.device)) as loader:
            loaded = loader.load(evaluation_requests(self.index, rows, AT_ONCE))
            for step, (request, images, failed) in enumerate(loaded, self.config.train.steps + 3):
                read = np.delete(np.arange(len(images)), failed)
                own = request.rows[read]
                labels = torch.as_tensor(self.split.label[own], device=self.device)
                domains = torch.tensor([number_of[domain] for domain in self.index.domain[own]], device=self.device)
                batches.append(Batch(step, images[read], labels, domains, ALONE.shard(len(read))))
        return batches

    def as_sources(self, batch: Batch) -> Batch:
        """A domain reward needs each image's source. A target's image gets the one that it is taken for."""
        models = self.dcaug.models if self.dcaug else {}
        model = next((model for scorer, model in models.items() if scorer.subject == "domain"), None)
        return replace(batch, domains=model(batch.images).argmax(dim=1)) if model else batch

    def choose(self, batch: Batch, weak: Tensor, wider: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """DCAug's images, choices and rewards."""
        dcaug, is_copy = self.dcaug, torch.tensor(False, device=self.device)
        assert dcaug is not None
        student, teacher = dcaug.score(weak, wider, batch.labels, batch.domains, is_copy)
        arguments = weak, wider, student.logits, teacher.logits, student.labels, dcaug.lam
        images, chose_wider = select_views(*arguments, teacher_labels=teacher.labels, per_sample=dcaug.per_sample)
        return images, chose_wider, reward(student, teacher, dcaug.lam)
