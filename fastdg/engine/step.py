"""One training step. It never reads from the device, so the host can queue the next one while this one runs."""

import torch
from torch import Tensor

from fastdg.config import Config
from fastdg.data.split import Split
from fastdg.engine.batches import Batch, Views
from fastdg.engine.learners import build_learners
from fastdg.engine.runtime import Runtime
from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.noise import check_noise
from fastdg.kernels.select import check_select
from fastdg.methods.dcaug import REWARDS, DCAug, Task
from fastdg.randomness import torch_seed


class Step:
    def __init__(self, config: Config, split: Split, runtime: Runtime) -> None:
        self.seed, self.runtime = config.seed, runtime
        torch.manual_seed(torch_seed(config.seed, step=0))
        self.learners = build_learners(config, split, runtime)
        self.final_model = self.learners["label"].for_inference(averaged=config.teacher.final)
        self.views = Views(config, runtime)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

        judges = {
            judge: runtime.compile(self.learners[judge.task].for_inference(judge.averaged))
            for judge in REWARDS.get(config.dcaug.reward, ())
        }
        self.dcaug = DCAug(judges, config.dcaug.lam, config.dcaug.per_sample) if judges else None

        checks = {"select": (check_select, self.dcaug), "noise": (check_noise, config.sfa.enabled)}
        self.kernels = {
            name: "triton" if use_triton(check, runtime.device) else "torch"
            for name, (check, needed) in checks.items()
            if needed
        }

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Trains on the batch. The figures that it returns are scalars on the device."""
        torch.manual_seed(torch_seed(self.seed, batch.step))
        truth: dict[Task, Tensor] = {"label": batch.labels, "domain": batch.domains}
        figures = {}
        weak, images = self.views(batch)
        if self.dcaug:
            with self.runtime.autocast():
                images, chose_wider = self.dcaug(weak, images, truth)
            figures["wider_fraction"] = chose_wider.float().mean()

        for task, learner in self.learners.items():
            learner.optimizer.zero_grad()
            with self.runtime.autocast():
                loss = learner.objective(images, truth[task], batch.step)
            self.scaler.scale(loss).backward()
            self.scaler.step(learner.optimizer)
            if learner.teacher:
                learner.teacher.update()
            figures["loss" if task == "label" else f"{task}_loss"] = loss.detach()
        self.scaler.update()
        return figures
