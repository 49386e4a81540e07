"""One training step. It never reads from the device, so the host can queue the next one while this one runs."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from fastdg.config import Config
from fastdg.data.split import Split
from fastdg.engine.batches import Batch, Views
from fastdg.engine.learners import Learner, build_learners
from fastdg.engine.runtime import Runtime
from fastdg.engine.shared_pass import SharedPass, why_not_exact
from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.noise import check_noise
from fastdg.kernels.select import check_select
from fastdg.methods.dcaug import REWARDS, DCAug, Judge, Task
from fastdg.randomness import torch_seed
from fastdg.timing import timed

log = logging.getLogger(__name__)


class Step:
    def __init__(self, config: Config, split: Split, runtime: Runtime) -> None:
        self.seed, self.runtime = config.seed, runtime
        torch.manual_seed(torch_seed(config.seed, step=0))
        self.learners = build_learners(config, split, runtime)
        self.final_model = self.learners["label"].for_inference(averaged=config.teacher.final)
        self.views = Views(config, runtime)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

        self.shared: dict[Task, SharedPass] = {}
        batch_size = config.data.batch_per_domain * len(split.train)
        judges = {judge: self._judge(judge, batch_size) for judge in REWARDS.get(config.dcaug.reward, ())}
        self.dcaug = DCAug(judges, config.dcaug.lam, config.dcaug.per_sample) if judges else None

        checks = {"select": (check_select, self.dcaug), "noise": (check_noise, config.sfa.enabled)}
        self.kernels = {
            name: "triton" if use_triton(check, runtime.device) else "torch"
            for name, (check, needed) in checks.items()
            if needed
        }

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Trains on the batch. The figures that it returns are scalars on the device."""
        self.runtime.begin_step()
        torch.manual_seed(torch_seed(self.seed, batch.step))
        truth: dict[Task, Tensor] = {"label": batch.labels, "domain": batch.domains}
        figures = {}
        for learner in self.learners.values():
            learner.optimizer.zero_grad()

        weak, images = self.views(batch)
        if self.dcaug:
            with self.runtime.autocast():
                images, chose_wider = self.dcaug(weak, images, truth)
            figures["wider_fraction"] = chose_wider.float().mean()

        for task, learner in self.learners.items():
            with self.runtime.autocast():
                with timed("forward"):
                    shared = self.shared.get(task)
                    features = shared.take(chose_wider) if shared else learner.objective.features(images)
                loss = learner.objective.loss(features, truth[task], batch.step)
            self._learn(learner, loss)
            figures["loss" if task == "label" else f"{task}_loss"] = loss.detach()
        self.scaler.update()
        return figures

    def _learn(self, learner: Learner, loss: Tensor) -> None:
        with timed("backward"):
            self.scaler.scale(loss).backward()
        with timed("optimiser"):
            self.scaler.step(learner.optimizer)
        if learner.teacher:
            with timed("EMA"):
                learner.teacher.update()

    def _judge(self, judge: Judge, batch_size: int) -> Callable[[Tensor], Tensor]:
        learner = self.learners[judge.task]
        if self.runtime.reuse_scoring and not judge.averaged:
            if (reason := why_not_exact(learner, self.runtime, batch_size)) is None:
                self.shared[judge.task] = SharedPass(learner)
                return self.shared[judge.task]
            log.info("the %s classifier's scoring pass is not reused for training: %s", judge.task, reason)
        return self.runtime.compile(learner.for_inference(judge.averaged))
