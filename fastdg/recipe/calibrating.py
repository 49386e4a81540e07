"""The last thing that a run gives its model, before the target is looked at."""

from dataclasses import replace

from fastdg.engine.output import Output
from fastdg.engine.trainer import Trainer
from fastdg.evaluation.calibration import SOURCE_VALIDATION, Calibration
from fastdg.recipe.inputs import Inputs, Loaders
from fastdg.run import Run
from fastdg.run.formats import BEFORE_RETRAINING


def calibrate_final_model(inputs: Inputs, trainer: Trainer, loaders: Loaders, output: Output) -> Calibration | None:
    """The final model has the selected weights. A retrained one has no validation images, and borrows the first's."""
    if inputs.split.validation:
        calibration = loaders.calibrate()
    else:
        first = trainer.runtime.ranks.from_first(lambda: Run(inputs.folder.path / BEFORE_RETRAINING).card.calibration)
        if first is None:
            return None
        calibration = replace(first, fitted_on=f"{SOURCE_VALIDATION}, before retraining")
    selection = trainer.selection
    output.save_model(selection.with_calibration(calibration))
    if calibration.thresholds and inputs.split.validation and selection.validation:
        selection.validation = replace(loaders.validate(calibration.thresholds), score=selection.validation.score)
    return calibration
