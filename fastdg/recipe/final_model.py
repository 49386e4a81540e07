"""What becomes of the selected model once the steps are over, in the runs that do not simply keep their best step."""

import logging
import math
from typing import Any

from safetensors.torch import load as deserialize

from fastdg.engine.output import Output
from fastdg.engine.trainer import Trainer, Validate
from fastdg.evaluation import Evaluation
from fastdg.run.formats import POOLED_FIGURES
from fastdg.run.model_file import named_weights, set_weights

log = logging.getLogger(__name__)


def select_final_model(
    trainer: Trainer, validate: Validate, output: Output, earlier: dict[str, Any] | None
) -> list[int] | None:
    """`earlier` is the result of the run that selected the step, if this one trained again. Returns SWAD's span."""
    selection, model, span = trainer.selection, trainer.final_model, None
    initial = named_weights(model.with_state(trainer.start)) if trainer.start else None

    def select(step: int) -> None:
        # After retraining, the only honest validation figures are from before those images were trained on.
        output.save_model(selection.take(step, _validation_of(earlier) if earlier else validate()))

    if earlier:
        selection.probe_accuracy = earlier.get("probe_val_accuracy")
        selection.start_score = earlier.get("start_score")
        select(trainer.step)
    for addon in trainer.addons if trainer.step else ():
        if addon.overrides("final") and (final := addon.final(deserialize(selection.file), initial)):
            if final.weights:
                set_weights(model, final.weights)
            span = final.steps or span
            select(span[-1] if span else selection.step)
    if initial and selection.is_below_start:
        start = "the probe" if trainer.config.probe.enabled else "model.init"
        log.info("%s is better on source validation than the averaged model, so it is kept instead", start)
        set_weights(model, initial)
        select(0)
        return None
    return span


def _validation_of(result: dict[str, Any]) -> Evaluation:
    figures = {name: result[f"val_{name}"] for name in POOLED_FIGURES if f"val_{name}" in result}
    score = result.get("val_score", result["val_accuracy"])
    return Evaluation(result["val_by_domain"], math.nan, result["val_by_class"], figures, score)
