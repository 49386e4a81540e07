"""Accuracy on whole, resized images, with no augmentation."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fastdg.data.index import Index, Ints
from fastdg.data.loader import Loader
from fastdg.data.plan import evaluation_requests
from fastdg.data.split import UNSEEN, Split
from fastdg.engine.runtime import Runtime
from fastdg.transfer import upload


@dataclass(frozen=True)
class Evaluation:
    by_domain: dict[str, float]
    loss: float

    @property
    def accuracy(self) -> float:
        """Each domain counts the same, whatever its size."""
        return fmean(self.by_domain.values())


@dataclass(frozen=True)
class Evaluator:
    index: Index
    split: Split
    loader: Loader
    batch_size: int
    runtime: Runtime

    @torch.no_grad()
    def __call__(self, model: nn.Module, parts: dict[str, Ints]) -> Evaluation:
        """`model` is in eval mode. `parts` holds rows of the index, by domain."""
        hits, losses = [], []
        rows = np.concatenate(list(parts.values()))
        for request, images in self.loader.load(evaluation_requests(self.index, rows, self.batch_size)):
            labels = upload(self.split.label[request.rows], images.device)
            with self.runtime.autocast():
                logits = model(images)
            hits.append(logits.argmax(dim=1) == labels)
            losses.append(F.cross_entropy(logits, labels, ignore_index=UNSEEN, reduction="none"))

        def by_domain(values: list[torch.Tensor]) -> list[float]:
            domains = torch.cat(values).cpu().double().split([len(part) for part in parts.values()])
            return [domain.mean().item() for domain in domains]

        return Evaluation(dict(zip(parts, by_domain(hits), strict=True)), fmean(by_domain(losses)))
