"""One training step. It never reads from the device, so the host can queue the next one while this one runs."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastdg.config import Config
from fastdg.data.split import Split
from fastdg.engine.batches import Batch, Views
from fastdg.engine.learners import build_learners
from fastdg.engine.runtime import Runtime
from fastdg.engine.shared_pass import SharedPass, why_not_exact
from fastdg.errors import UserError
from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.noise import check_noise
from fastdg.kernels.select import check_select
from fastdg.methods.dcaug import REWARDS, DCAug, Judge, Task
from fastdg.methods.objectives import MicroBatches
from fastdg.randomness import torch_seed
from fastdg.timing import timed

log = logging.getLogger(__name__)


class Step:
    def __init__(self, config: Config, split: Split, runtime: Runtime) -> None:
        self.seed, self.runtime, self.sources = config.seed, runtime, list(split.train)
        self.share = runtime.ranks.share(config.data.batch_per_domain * len(split.train))
        if self.share.total < runtime.ranks.count:
            raise UserError(
                f"a step has {self.share.total} images, too few for {runtime.ranks.count} processes. "
                "Start fewer, or raise data.batch_per_domain."
            )
        largest_share = math.ceil(self.share.total / runtime.ranks.count)
        at_once = min(config.train.micro_batch or largest_share, largest_share)
        self.parts = math.ceil(len(self.share) / at_once)
        self.inference_batch = 2 * at_once
        torch.manual_seed(torch_seed(config.seed, step=0))
        self.learners = build_learners(config, split, runtime)
        self._check_batch_norm(in_parts=at_once < largest_share)
        self.final_model = self.learners["label"].for_inference(averaged=config.teacher.final)
        self.views = Views(config, runtime)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

        self.last_choices: Tensor | None = None  # the whole batch's: 1 for the wider view
        self.shared: dict[Task, SharedPass] = {}
        judges = {judge: self._judge(judge) for judge in REWARDS.get(config.dcaug.reward, ())}
        self.dcaug = DCAug(judges, config.dcaug.lam, config.dcaug.per_sample) if judges else None

        checks = {"select": (check_select, self.dcaug), "noise": (check_noise, config.sfa.enabled)}
        self.kernels = {
            name: "triton" if use_triton(check, runtime.device) else "torch"
            for name, (check, needed) in checks.items()
            if needed
        }

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Trains on the batch. The figures that it returns are the whole batch's, as scalars on the device."""
        self.runtime.begin_step()
        torch.manual_seed(torch_seed(self.seed, batch.step, self.runtime.ranks.number))
        truth: dict[Task, Tensor] = {"label": batch.labels, "domain": batch.domains}
        figures = {}
        for learner in self.learners.values():
            learner.optimizer.zero_grad()

        weak, images = self.views(batch)
        chose_wider = torch.ones_like(batch.labels, dtype=torch.bool)
        if self.dcaug:
            with self.runtime.autocast():
                images, chose_wider = self.dcaug(weak, images, truth, batch.share, batch.step)
            self.last_choices = batch.share.gather(chose_wider.float())
            figures["wider_fraction"] = chose_wider.sum() / batch.share.total

        for task, learner in self.learners.items():
            parts = list(zip(images.tensor_split(self.parts), truth[task].tensor_split(self.parts), strict=True))
            figures["loss" if task == "label" else f"{task}_loss"] = self._backward(task, parts, chose_wider, batch)
            with timed("optimiser"):
                self.scaler.step(learner.optimizer)
            if learner.teacher:
                with timed("EMA"):
                    learner.teacher.update()
        self.scaler.update()
        return dict(zip(figures, self.runtime.ranks.sum(torch.stack(list(figures.values()))), strict=True))

    def _backward(self, task: Task, parts: MicroBatches, chose_wider: Tensor, batch: Batch) -> Tensor:
        """Leaves the whole batch's gradient in the task's model, and returns this rank's part of the loss."""
        learner, losses = self.learners[task], []
        with self.runtime.autocast():
            learner.objective.begin(parts, batch.share, batch.step)
        for images, labels in parts:
            with self.runtime.autocast():
                with timed("forward"):
                    shared = self.shared.get(task)
                    features = shared.take(chose_wider) if shared else learner.objective.features(images)
                loss = learner.objective.loss(features, labels, batch.step) * (len(labels) / batch.share.total)
            losses.append(loss.detach())
            with timed("backward"):
                learner.gradients.backward(self.scaler.scale(loss), last=len(losses) == len(parts))
        return torch.stack(losses).sum()

    def _judge(self, judge: Judge) -> Callable[[Tensor], Tensor]:
        learner = self.learners[judge.task]
        if self.runtime.reuse_scoring and not judge.averaged:
            in_parts = "train.micro_batch allows no room for its activations" if self.parts > 1 else None
            if (reason := in_parts or why_not_exact(learner, self.runtime, len(self.share))) is None:
                self.shared[judge.task] = SharedPass(learner)
                return self.shared[judge.task]
            log.info("the %s classifier's scoring pass is not reused for training: %s", judge.task, reason)
        model = self.runtime.compile(learner.for_inference(judge.averaged))
        return lambda both: torch.cat([model(part) for part in both.tensor_split(self.parts)])

    def _check_batch_norm(self, in_parts: bool) -> None:
        if not any(norm.training for learner in self.learners.values() for norm in learner.model.batch_norms()):
            return
        if self.share.total == 1:
            raise UserError(
                "batch norm cannot train on one image. Raise data.batch_per_domain or set model.freeze_bn=true."
            )
        if in_parts:
            raise UserError(
                "train.micro_batch would change the result, since batch norm takes its statistics from the images "
                "that it sees at once. Set model.freeze_bn=true, or use more processes, which share the statistics."
            )
