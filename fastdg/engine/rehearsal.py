"""A trial step for a run with plug-ins, so that their mistakes show before the first real one."""

import torch

from fastdg.config.plugins import blamed
from fastdg.engine.trainer import Trainer
from fastdg.engine.trials import restored, spare_objective, trial_batch


def rehearse(trainer: Trainer) -> None:
    """The trainer's state stays as it is."""
    config, learner = trainer.config, trainer.learners["label"]
    plugins = [f"{key}={name}" for key, name in config.hooks_in_use]
    if config.objective.is_own:
        plugins.insert(0, f"objective.name={config.objective.name}")
    if not plugins:
        return

    with restored(trainer), spare_objective(trainer):
        # It is step 1 to the objective, but the warm-ups are over, so that every part of the step runs.
        batch = trial_batch(trainer, max(config.sfa.warmup, config.train.head_warmup) + 1)
        plan, _ = trainer.planner.plan(batch)
        with blamed(f"a trial step with {' and '.join(plugins)}"):
            for operation in trainer.views.own_operations.values():  # the plan may not have drawn it
                operation(batch.images.clone(), torch.rand(len(batch.images), 1, device=batch.images.device))
            learner.objective.restarts_optimizer(1)
            trainer.launch(batch.images, plan._replace(step=1), None)
