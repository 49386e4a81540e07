"""A method that combines with any objective. The trainer calls it at these points, and knows nothing else of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastdg.config import Config
from fastdg.methods.ema import EMA
from fastdg.methods.gradient import Gradient
from fastdg.models.classifier import Classifier
from fastdg.models.transforms.cutting import Layer

Tensors = Mapping[str, Tensor]


class Final(NamedTuple):
    """A model that takes the place of the selected one."""

    weights: Tensors | None = None  # as a model's file has them. With None, the student already holds them
    steps: list[int] | None = None  # the first and the last, if it is a mean over steps


class Addon:
    taps: Sequence[Layer] = ()  # the layers whose outputs `loss` gets
    rate_scale = 1.0  # of `weights`, times optim.lr
    config: Config  # the run's. It is there once the add-on is built

    def __init__(self, model: Classifier, hparams: Any) -> None:
        self.model, self.hparams = model, hparams
        self.weights = nn.Module()  # whatever it trains beside the classifier

    def loss(self, tapped: Tensors, pretrained: Tensors) -> Tensor:
        """A further term, after the head's warm-up. It gets the taps' outputs in the model and in a frozen copy."""
        raise NotImplementedError

    def gradient(self, gradient: Gradient, again: Callable[[], Gradient], loss_scale: Tensor) -> Gradient:
        """What the classifier steps with. `again` works the gradient out anew, from the weights as they are then.

        Gradients are `loss_scale` times their true size.
        """
        return gradient

    def rate_factor(self, step: int) -> float:
        """What multiplies every learning rate at that step."""
        return 1.0

    def restarts_optimizer(self, step: int) -> bool:
        return False

    def plan_step(self, step: int) -> Mapping[str, float]:
        """Values that change from step to step, which `average` gets on the device."""
        return {}

    def average(self, teacher: EMA, images: Tensor, planned: Tensors) -> None:
        """Takes the place of the teacher's usual update. `images` are this rank's views."""
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        pass

    def after_evaluation(self, loss: float) -> None:
        pass

    def retrace(self, losses: Mapping[int, float]) -> None:
        """Before retraining, which has no validation, it gets the first run's losses by their steps."""

    @property
    def ended(self) -> bool:
        """Whether the run is to stop early."""
        return False

    def final(self, selected: Tensors, initial: Tensors | None) -> Final | None:
        """`initial` is the model before its backbone trained, if its head was trained by then."""
        return None

    def state_dict(self) -> dict[str, Tensor]:
        return self.weights.state_dict()

    def load_state_dict(self, state: Tensors) -> None:
        self.weights.load_state_dict(state)

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Addon, method)
