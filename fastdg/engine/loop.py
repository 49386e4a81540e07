"""The training loop, and the choice of a step. Neither sees the target domain."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from fastdg.config.schema import TrainConfig
from fastdg.engine.batches import Batch
from fastdg.engine.evaluation import Evaluation
from fastdg.engine.meters import Figures, Throughput, diverged
from fastdg.engine.step import Step
from fastdg.engine.trace import Trace
from fastdg.results.model_file import save_model
from fastdg.results.run_folder import RunFolder
from fastdg.timing import timed


class Progress(Protocol):
    def advance(self, step: int) -> None: ...

    def show(self, line: dict[str, Any]) -> None:
        """`line` has just been added to metrics.jsonl."""


@dataclass(frozen=True)
class Outcome:
    selected_step: int
    validation: Evaluation
    images_per_second: float


def fit(
    config: TrainConfig,
    train_step: Step,
    batches: Iterable[Batch],
    validate: Callable[[], Evaluation],
    folder: RunFolder,
    progress: Progress,
    trace: Trace,
) -> Outcome:
    """Leaves the model of the first step with the best validation accuracy in the folder."""

    def record(**line: Any) -> None:
        folder.add_metrics(line)
        progress.show(line)

    figures, throughput = Figures(), Throughput(train_step.runtime.synchronize)
    best: tuple[int, Evaluation] | None = None
    if 0 in trace.switches:
        trace.switch()
    for batch in batches:
        step = batch.step
        figures.add(step, train_step(batch))
        throughput.add(len(batch.images))
        progress.advance(step)

        evaluate = step % config.eval_every == 0 or step == config.steps
        if evaluate or step % config.log_every == 0:
            record(step=step, **figures.take_means(), images_per_second=throughput.rate())
        if evaluate:
            with throughput.paused(), timed("evaluation"):
                scores = validate()
                if not math.isfinite(scores.loss):
                    raise diverged(f"the validation loss is {scores.loss}", step)
                record(step=step, val_accuracy=scores.accuracy, val_loss=scores.loss, val_by_domain=scores.by_domain)
                if best is None or scores.accuracy > best[1].accuracy:
                    best = step, scores
                    save_model(train_step.final_model, folder.model, step)
        if step in trace.switches:
            with throughput.paused():
                trace.switch()
        if step == 1 < config.steps:
            throughput.restart()

    assert best is not None  # the last step is always evaluated
    return Outcome(*best, throughput.rate())
