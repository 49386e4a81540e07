"""The frozen lower part of a backbone. It is the same in the student and the teacher, so it runs once for both.

With two thirds of the backbone frozen, DCAug's two views cost 2 × ⅔ forward passes here. Above, scoring costs 4 × ⅓
and training 3 × ⅓. That makes 3.7 passes, where training all of the backbone makes 7.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdg.common.errors import UserError
from fastdg.common.tracking import tracked
from fastdg.methods.dcaug import of_chosen_view
from fastdg.models.classifier import Classifier
from fastdg.models.inference import TRIAL_IMAGES, for_inference
from fastdg.models.parts import Part
from fastdg.models.stages import find_stages
from fastdg.models.transforms.cutting import POOLED, Layer, cut, is_inside
from fastdg.runtime.device import Runtime

log = logging.getLogger(__name__)


class Cuts(NamedTuple):
    """Each is the name of a stage's last module, or POOLED."""

    end: str  # where the frozen part ends. Scoring and validation begin here
    start: str | None  # where training begins, which is lower if a method acts inside the frozen part. None: the images


class Shared(NamedTuple):
    """What the frozen part gives for both views, the weak ones first."""

    at_start: Tensor
    at_end: Tensor


def find_cuts(model: Classifier, layers: Sequence[Layer], needs_images: bool) -> Cuts | None:
    """`layers` are those whose outputs training changes. Returns None, with a warning, if nothing can be shared."""
    end = model.frozen_through
    if end is None:
        return None
    try:
        cuts = Cuts(end, None if needs_images else _last_stage_below(model, end, layers))
        pieces = _pieces(model.alias().eval(), cuts)
        with torch.no_grad():
            values = [model.dummy_input()]
            for name in [name for name in pieces if name != POOLED]:
                values = pieces[name](*values)
                if len(values) > 1:
                    raise UserError(f"other values go around {name}")
    except UserError as error:
        log.warning("the frozen part of %s is not shared, so the run is slower: %s", model.config.name, error)
        return None
    return cuts


def _last_stage_below(model: Classifier, end: str, layers: Sequence[Layer]) -> str | None:
    if not layers:
        return end
    stages = find_stages(model, "sharing")
    last = min(stages.order.index(name) for name in (end, *(layer.name for layer in layers)))
    below = [name for name in stages.ends if stages.order.index(name) <= last]
    return next((name for name in reversed(below) if not any(is_inside(name, layer.name) for layer in layers)), None)


def _pieces(model: Classifier, cuts: Cuts) -> dict[str, nn.Module]:
    names = {name for name in cuts if name}
    return cut(model, *names) if names else {POOLED: nn.Sequential(model.normalize, model.backbone)}


class FrozenPart:
    def __init__(self, model: Classifier, cuts: Cuts, runtime: Runtime, batch_size: int) -> None:
        """`model` is in eval mode. `batch_size` is the most images to take at once."""
        self.cuts, self._batch_size = cuts, batch_size
        self._networks: dict[str, Callable[[Tensor], Tensor]] = {}
        self._example = model.trial_input(TRIAL_IMAGES)
        for name, piece in _pieces(model, cuts).items():
            if name in cuts:
                part = Part(model, piece, self._example, with_head=False)
                self._networks[name] = for_inference(part, runtime, batch_size, f"frozen {name}".strip()).features
                with torch.no_grad(), runtime.autocast():
                    self._example = part.features(self._example)

    def __call__(self, images: Tensor) -> Tensor:
        """What `above` takes."""
        return self._through(images).at_end

    def above(self, model: Classifier) -> Classifier:
        """The rest of the student or of its teacher, either of which is in eval mode."""
        piece = nn.Identity() if self.cuts.end == POOLED else cut(model, self.cuts.end)[POOLED]
        return Part(model, piece, self._example, with_head=True)

    def of_both_views(self, weak: Tensor, wider: Tensor) -> Shared:
        return self._through(torch.cat([weak, wider]))

    def for_training(self, chosen: Tensor, chose_wider: Tensor | None, shared: Shared | None) -> Tensor | None:
        """Where training begins for the `chosen` images, or None if it needs the images themselves."""
        if self.cuts.start is None:
            return None
        if shared is None or chose_wider is None or len(shared.at_start) < 2 * len(chosen):
            return self._run(self.cuts.start, chosen)
        weak, wider = shared.at_start.chunk(2)
        return of_chosen_view(chose_wider, wider, weak)

    def _through(self, images: Tensor) -> Shared:
        end, start = self.cuts
        at_start = images if start is None else self._run(start, images)
        return Shared(at_start, at_start if start == end else self._run(end, at_start))

    def _run(self, piece: str, values: Tensor) -> Tensor:
        with tracked("frozen part"):
            outputs = [self._networks[piece](part) for part in values.split(self._batch_size)]
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
