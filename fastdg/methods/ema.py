"""The teacher: an exponential moving average of a student."""

import torch
from torch import Tensor

from fastdg.models.classifier import Classifier

COPIED_UNTIL = 2  # a teacher starts as its student's copy, and its first update is another copy


class EMA:
    """teacher ← decay · teacher + (1 − decay) · student, in fp32: at 0.999 a half-precision average stops moving."""

    def __init__(self, student: Classifier, decay: float) -> None:
        self.model = student.copy().eval().requires_grad_(False)
        self.decay = decay
        self._own, self._students = ([*averaged(model).values()] for model in (self.model, student))

    @torch.no_grad()
    def update(self) -> None:
        torch._foreach_lerp_(self._own, self._students, 1 - self.decay)

    @torch.no_grad()
    def move(self, share: Tensor) -> None:
        """An update in which the student has that share, which is on the device."""
        differences = torch._foreach_sub(self._students, self._own)
        torch._foreach_mul_(differences, share)
        torch._foreach_add_(self._own, differences)

    @torch.no_grad()
    def copy_student(self) -> None:
        """What the very first update amounts to."""
        torch._foreach_copy_(self._own, self._students)


def averaged(model: Classifier) -> dict[str, Tensor]:
    """The weights that train, and BN's statistics if they move, since averaged weights need averaged statistics."""
    moving = () if model.config.freeze_bn else (".running_mean", ".running_var")
    statistics = {name: value for name, value in model.named_buffers() if name.endswith(moving)}
    tensors: dict[str, Tensor] = dict(model.named_parameters()) | statistics
    return {name: value for name, value in tensors.items() if name not in model.frozen_tensors}
