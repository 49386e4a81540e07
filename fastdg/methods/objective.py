"""What a classifier minimises. This class is ERM. A baseline, or a user's own method, overrides a part of it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.config.fields import Needs
from fastdg.models.classifier import Classifier
from fastdg.models.task import Task, task_for
from fastdg.runtime.ranks import Shard
from fastdg.runtime.transfer import upload

Loss = Tensor | dict[str, Tensor]  # named terms are added up, and each is logged


@dataclass(frozen=True)
class Setup:
    """What an objective is built from.

    Attributes:
        features: The width of the pooled feature.
        classes: The number of classes.
        domains: The number of source domains.
        per_domain: The number of images of each domain in a step.
        classifier: The model that the run trains. Do not make it an attribute of the objective.
    """

    features: int
    classes: int
    domains: int
    per_domain: int
    classifier: Classifier = field(default=None, repr=False, compare=False)  # type: ignore[assignment]
    config: Config = field(default_factory=Config, repr=False, compare=False)
    hparams: Any = None  # the values of the objective's `Keys`
    device: torch.device = field(default=torch.device("cpu"), repr=False)  # where the objective will be moved

    @property
    def has_live_norms(self) -> bool:
        return bool(self.classifier and self.classifier.live_norms())

    def network(self, outputs: int) -> Classifier:
        """A second network: a copy of the untrained backbone, with a new head of that many outputs."""
        return self.classifier.with_new_head(outputs)

    def require(self, method: str, domains: int = 1, per_domain: int = 1) -> None:
        """Refuses a run that has fewer source domains, or fewer images of each in a step, than `method` needs."""
        if self.domains < domains:
            raise UserError(
                f"{method} compares source domains, so it needs {domains} and there is {self.domains}. "
                "Choose a method that needs no domain labels, such as teach_dcaug."
            )
        if self.per_domain < per_domain:
            raise UserError(f"{method} needs {per_domain} images of each domain. Raise data.batch_per_domain.")


@dataclass(frozen=True)
class Samples:
    """A step's whole batch, whichever processes hold it. Its rows are in the order of their domains.

    Attributes:
        step: The step's number, counted from 1.
        labels: The classes, `[B]`, or the probabilities `[B, C]` that `mix` gave. With `data.multilabel` it is
            `[B, C]`, and 1 for each class that an image has.
        domains: Each row's source domain, `[B]`.
        per_domain: The number of rows of each domain.
        rng: A NumPy generator that gives the same draws in every process, and after a resume.
        shard: This process's part of the batch. `shard.rows` is a slice of the rows, and `shard.gather(own)` joins
            every process's rows of a tensor.
        multilabel: The value of `data.multilabel`.
    """

    step: int
    labels: Tensor
    domains: Tensor
    per_domain: int
    rng: np.random.Generator
    shard: Shard
    multilabel: bool = False
    drawn: Mapping[str, Tensor] = field(default_factory=dict)  # what `draw_step` gave, on the device
    phase: Any = None  # what `phase_of` gave

    @property
    def task(self) -> Task:
        return task_for(self.multilabel)

    def by_domain(self, values: Tensor) -> Tensor:
        """Reshapes `[B, …]` to `[domains, per_domain, …]`."""
        if len(self.domains) < self.shard.total:
            raise UserError("by_domain needs the whole batch. Set `_mean_over_samples = False` in the objective.")
        return torch.unflatten(values, 0, (-1, self.per_domain))

    def rows_of(self, *domains: int | Tensor) -> Tensor:
        """The numbers of those domains' rows."""
        rows = torch.arange(self.per_domain, device=self.labels.device)
        return torch.cat([rows + domain * self.per_domain for domain in domains])

    def cross_entropy(self, logits: Tensor, rows: Tensor | None = None) -> Tensor:
        """The mean class loss of the whole batch's logits, or of the logits of those rows."""
        return self.task.loss(logits, self.labels if rows is None else self.labels[rows])

    def at_label(self, values: Tensor) -> Tensor:
        """Picks the true class's column from `[B, C]`, which gives `[B, 1]`."""
        if self.multilabel:
            raise UserError("at_label needs one class for each image, and data.multilabel=true allows any number.")
        return values.gather(1, self.labels[:, None])

    def tensor(self, drawn: ArrayLike) -> Tensor:
        """Sends something that was drawn from `rng` to the device."""
        return upload(as_tensor(drawn), self.labels.device)


def as_tensor(drawn: ArrayLike) -> Tensor:
    values = torch.from_numpy(np.array(drawn))  # a copy, since torch takes no reversed view
    return values.to(torch.get_default_dtype()) if values.is_floating_point() else values


class Objective(nn.Module):
    """What the classifier minimises. This class is ERM: subclass it, and override what differs.

    Its parameters train with the head, and a checkpoint holds them and its buffers.

    Attributes:
        setup: The sizes that it was built from.
        hparams: The values of its keys, if it declares them in a class `Keys`.
        layers: The modules of the backbone at which `at_layer` is called. `None` means the backbone's default ones.
    """

    layers: list[str] | None = []
    _mean_over_samples = True  # so `loss` can be given a part of the batch at a time, and no features are exchanged
    _domains_apart = False  # whether live batch norm is to see each domain's rows by themselves

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        if setup.hparams:
            self.hparams: Any = setup.hparams

    def loss(self, features: Tensor, head: nn.Linear, batch: Samples) -> Loss:
        """Gives the loss: a scalar, or a dict of named scalars, which are added up and each logged.

        Args:
            features: The whole batch's pooled features, `[B, F]`, in fp32 and after dropout.
            head: The linear layer that turns features into logits.
            batch: Their labels and domains.
        """
        return self.risk(features, head, batch)

    @staticmethod
    def risk(features: Tensor, head: nn.Linear, batch: Samples) -> Tensor:
        """The mean cross-entropy, which is ERM's whole loss and the first term of most others."""
        return batch.cross_entropy(head(features))

    def mix(self, images: Tensor, batch: Samples) -> tuple[Tensor, Tensor]:
        """Changes the images before the backbone sees them.

        Args:
            images: This process's images, as uint8.
            batch: The whole batch's labels and domains.

        Returns:
            As many images, as uint8 or as floats from 0 to 1, and the whole batch's labels or class probabilities.
        """
        return images, batch.labels

    def at_layer(self, z: Tensor, batch: Samples) -> Tensor:
        """Replaces the output of each of `layers`. `z` is this process's, as `[rows, channels, pixels]`."""
        return z

    def restarts_optimizer(self, step: int) -> bool:
        """Whether to clear the optimiser's moments before that step."""
        return False

    # A replay of a CUDA graph runs no Python. So a baseline reads neither `batch.rng` nor `batch.step`, and has these.

    def draw_step(self, rng: np.random.Generator) -> Mapping[str, ArrayLike]:
        """A step's draws on the host, which become `batch.drawn`. Their shapes are the same at every step."""
        return {}

    def phase_of(self, step: int) -> Hashable:
        """What makes that step's work differ from another's. It becomes `batch.phase`, and has a graph of its own.

        The checks at start-up take the greatest of those that follow the warm-up, so that one should do the most work.
        """
        return None


def needs_of(objective: object) -> Needs:
    """A user's class may have the name for something else."""
    needs = getattr(objective, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


def named_terms(loss: object, source: str) -> dict[str, Tensor]:
    """A loss as a dict. A single term has an empty name."""
    terms: dict[str, Any] = loss if isinstance(loss, dict) else {"": loss}
    if not (terms and all(isinstance(term, Tensor) and term.ndim == 0 for term in terms.values())):
        raise UserError(f"{source} must give a scalar tensor, or a dict of them.")
    return terms


def overrides(objective: Objective, method: str) -> bool:
    return getattr(type(objective), method) is not getattr(Objective, method)
