"""What becomes of the selected model once the steps are over, in the runs that do not simply keep their best step."""

import logging
import math
from collections.abc import Callable
from typing import Any

from safetensors.torch import load as deserialize

from fastdg.evaluation import Evaluation
from fastdg.methods.wise import blend
from fastdg.results.model_file import named_weights, set_weights
from fastdg.training.output import Output
from fastdg.training.trainer import Trainer, Validate

log = logging.getLogger(__name__)


def select_final_model(
    trainer: Trainer, validate: Validate, output: Output, earlier: dict[str, Any] | None
) -> list[int] | None:
    """`earlier` is the result of the run that selected the step, if this one trained again. Returns SWAD's span."""
    selection, model, span = trainer.selection, trainer.final_model, None
    initial = named_weights(model.with_state(trainer.start)) if trainer.start else None
    measure: Callable[[], Evaluation] = validate

    def take(step: int) -> None:
        output.save_model(selection.take(step, measure()))

    if earlier:  # the only honest validation figures are from before those images were trained on
        measure = lambda: Evaluation(earlier["val_by_domain"], math.nan, earlier["val_by_class"])  # noqa: E731
        take(trainer.step)
    if trainer.swad and trainer.step:
        stretch = trainer.swad.give_to_student()
        span = [stretch.first, stretch.last]
        take(stretch.last)
    if initial and trainer.config.wise.enabled:
        set_weights(model, blend(initial, deserialize(selection.file), trainer.config.wise.alpha))
        take(selection.step)
    if initial and selection.is_below_probe:
        log.info("the probe is better on source validation than the averaged model, so it is kept instead")
        set_weights(model, initial)
        span = None
        take(0)
    return span
