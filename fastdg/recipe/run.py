"""A run from top to bottom. Every rank runs this, and `ranks.from_first` marks what only one does."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace

from safetensors.torch import load as deserialize

from fastdg.common.errors import Diverged, Paused, TrainingError, UserError, is_out_of_memory
from fastdg.config import Config
from fastdg.config.checks import as_given
from fastdg.config.plugins import imported_afresh
from fastdg.config.sizing import STOP_KEY, with_keys
from fastdg.data.loading.batches import Batch
from fastdg.engine.output import Output, Progress
from fastdg.evaluation import Evaluation
from fastdg.evaluation.calibration import SOURCE_VALIDATION, Calibration
from fastdg.recipe.inputs import Inputs, Result, find_inputs
from fastdg.recipe.job import Job, opened
from fastdg.recipe.outcome import announce, measure
from fastdg.recipe.probing import probe
from fastdg.recipe.trace import traced
from fastdg.recipe.twins import outputs_of, twins_among
from fastdg.run import Run
from fastdg.run.formats import BEFORE_RETRAINING, POOLED_FIGURES
from fastdg.run.model_file import named_weights, restore_weights, set_weights
from fastdg.run.stop import DIVERGED, Stop, set_stop
from fastdg.runtime.driver import has_gpu
from fastdg.runtime.ranks import ALONE, Ranks
from fastdg.runtime.signals import Listener

log = logging.getLogger(__name__)

ShowProgress = Callable[[int], AbstractContextManager[Progress]]


def train(
    config: Config,
    progress: ShowProgress,
    ranks: Ranks = ALONE,
    twins: Sequence[Config] = (),
    pause_at: float = math.inf,
) -> Result:
    """The last two are a sweep's: runs that may share this training, and the step after which it raises `Paused`."""
    signals = Listener(ranks)

    def run(inputs: Inputs, others: list[Inputs], earlier: Result | None = None) -> Result:
        if inputs.finished:
            return inputs.finished
        with opened(inputs, others, ranks, signals, earlier) as job:
            announce(job)
            probe(job)
            if not inputs.config.train.steps:
                job = replace(job, judge=job.untrained)
            speed = fit(job, progress, math.inf if earlier else pause_at)
            averaged_steps = select(job)
            calibration = calibrate(job)
            result = measure(job, speed, averaged_steps, calibration)  # the target, now that every choice is made
            stored = ranks.from_first(lambda: inputs.folder.finish(result))
            job.callbacks.finish(stored)
            return stored

    def choose(inputs: Inputs, others: list[Inputs]) -> Result:
        """The run that selects the step, for one that then trains again."""
        choosing = find_inputs(_before_retraining(inputs), ranks)
        result = run(choosing, list(twins_among(map(_before_retraining, others), choosing)))
        gc.collect()  # its models are in cycles, and the device needs the room
        return result

    with _naming_a_cure_for_memory(config), imported_afresh(config):
        _check_launch(config, ranks)
        inputs = find_inputs(config, ranks)
        others = [] if inputs.finished or inputs.pace.may_replan else list(twins_among(twins, inputs))
        if inputs.finished or not config.train.retrain:
            return run(inputs, others)

        earlier = choose(inputs, others)
        others = [each for each in others if _choice_of(choose(each, [])) == _choice_of(earlier)]
        log.info("training again from the start, for %d steps, on the validation images too", earlier["selected_step"])
        inputs, *others = (replace(each, split=each.split.for_retraining()) for each in (inputs, *others))
        return run(inputs, others, earlier)


def fit(job: Job, show_progress: ShowProgress, pause_at: float) -> float:
    """Takes the steps that are left, and keeps the best on source validation. Gives the images a second."""
    inputs, trainer, loaders = job.inputs, job.trainer, job.loaders
    folder = inputs.folder if trainer.runtime.ranks.first else None
    data = inputs.for_checkpoints | {"plugins": job.plugins}
    validate = None if job.earlier else job.judge.validate
    on_line = [job.callbacks.add_line, lambda line: loaders.skipped.collect()]
    batches = traced(loaders.batches(trainer.steps_left), trainer, inputs.folder)
    with closing(batches), show_progress(trainer.last_step) as progress:
        own = Output(inputs.config, data, trainer.record, folder, progress, validate, on_line, job.judge.record_target)
        outputs = [own, *outputs_of(job.twins, inputs, own, job.judge, loaders.skipped.bad)]
        try:
            in_time = inputs.pace.in_time(batches, lambda step: job.replan({STOP_KEY: step}))
            trainer.fit(_until(pause_at, in_time), outputs)
        except Diverged as error:
            for each in outputs if error.in_training else [own]:
                if each.folder:
                    set_stop(each.folder.path, Stop(DIVERGED, error.step))
            raise
    return trainer.metrics.throughput.rate()


def _until(step: float, batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if batch.step > step:
            raise Paused
        yield batch


def select(job: Job) -> list[int] | None:
    """Leaves the model to keep in `final_model`. If that is a mean over steps, gives the first and the last."""
    trainer, selection, model, span = job.trainer, job.trainer.selection, job.trainer.final_model, None
    initial = named_weights(model.with_state(trainer.start)) if trainer.start else None

    def keep(step: int) -> float:
        # After retraining, the only honest validation figures are from before those images were trained on.
        validation = _validation_of(job.earlier) if job.earlier else job.judge.validate()
        job.save_model(selection.take(step, validation))
        return validation.score

    score = keep(trainer.step) if job.earlier else math.inf
    for addon in trainer.addons if trainer.step else ():
        if addon.overrides("final") and (final := addon.final(deserialize(selection.file), initial)):
            if final.weights:
                set_weights(model, final.weights)
            span = final.steps or span
            score = keep(span[-1] if span else selection.step)
    start_score, _ = job.at_start()
    if initial and start_score is not None and score < start_score:
        start = "the probe" if job.inputs.config.probe.enabled else "the model that the run began with"
        log.info("%s is better on source validation than the averaged model, so it is kept instead", start)
        set_weights(model, initial)
        keep(0)
        span = None
    restore_weights(model, selection.file)
    return span


def calibrate(job: Job) -> Calibration | None:
    """A retrained model has no validation images, and borrows the first run's calibration."""
    selection, first_run = job.trainer.selection, job.inputs.folder.path / BEFORE_RETRAINING
    if not job.earlier:
        calibration = job.judge.calibrate()
    elif first := job.trainer.runtime.ranks.from_first(lambda: Run(first_run).card.calibration):
        calibration = replace(first, fitted_on=f"{SOURCE_VALIDATION}, before retraining", reference=None)
    else:
        return None
    job.save_model(selection.with_calibration(calibration))
    if calibration.thresholds and selection.validation and not job.earlier:
        selection.validation = replace(job.judge.validate(calibration.thresholds), score=selection.validation.score)
    return calibration


def _before_retraining(inputs: Inputs) -> Config:
    choosing = with_keys(inputs.config, {"train.retrain": False})
    choosing.out = str(inputs.folder.path / BEFORE_RETRAINING)
    return choosing


def _choice_of(result: Result) -> list[object]:
    return [result[name] for name in ("selected_step", "val_by_class", "temperature")]


def _validation_of(result: Result) -> Evaluation:
    figures = {name: result[f"val_{name}"] for name in POOLED_FIGURES if f"val_{name}" in result}
    return Evaluation(result["val_by_domain"], math.nan, result["val_by_class"], figures, result["val_score"])


def _check_launch(config: Config, ranks: Ranks) -> None:
    ours = as_given(config)
    firsts = ranks.from_first(lambda: ours)
    for key in ours:
        if key != "out" and ours[key] != firsts.get(key):
            raise UserError(f"{key}={ours[key]} here, and {firsts.get(key)} on rank 0. Give every node the same keys.")
    if config.train.device != "cpu":
        has_gpu()  # refuses a wrong driver before the wait for an index


@contextmanager
def _naming_a_cure_for_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        now = config.train.micro_batch
        cure = f"Lower train.micro_batch from {now}" if now else "Set train.micro_batch, to 16 for example"
        cure += ": a step then takes its images that many at a time, with the same result. Or lower"
        raise TrainingError(
            f"out of memory. {'Lower' if config.objective.is_domainbeds else cure} data.batch_per_domain or "
            "data.cache_gb, set data.resident=false, and check that no other job is using the device."
        ) from None
