"""A step's two views: drawn on the host, and made on the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fastdg.augment.operations import Function
from fastdg.augment.policies import draw_policy, draw_weak
from fastdg.augment.stages import DenseStage, Stage, run_dense, run_grouped
from fastdg.config import Config
from fastdg.data.loading.batches import Batch
from fastdg.runtime.checks import agree, trial_images
from fastdg.runtime.device import Runtime
from fastdg.runtime.randomness import Purpose, generator
from fastdg.runtime.ranks import Shard
from fastdg.runtime.transfer import upload_together
from fastdg.runtime.ways import Problem

Stages = Sequence[Stage | DenseStage]

COMPILED_VIEWS = "the compiled views"
ROUNDING = 1e-2  # of a stage's pixels: about one grey level


class Views:
    """The weak view of a batch, and the policy's view on top of it. With no policy the two are the same."""

    def __init__(
        self, config: Config, runtime: Runtime, shard: Shard, own_operations: Mapping[str, Function] | None = None
    ) -> None:
        self.config, self.runtime, self.own_operations = config, runtime, own_operations or {}
        # A user's operation need not compile, and is called only on the images that drew it.
        self.dense = (runtime.compiled or runtime.cuda_graphs) and not own_operations
        self._run_dense = runtime.compile(run_dense, COMPILED_VIEWS)
        if runtime.compiled and self.dense:
            self._check(shard)

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Both views, outside a training step. The step sends its stages to the device with the rest of its plan."""
        stages = [self.for_shard(drawn, batch.shard) for drawn in self.draw(batch.step, batch.shard.total)]
        weak_stages, wider_stages = upload_together(stages, batch.images.device)
        weak = self.apply(batch.images, weak_stages)
        return weak, self.apply(weak, wider_stages)

    def draw(self, step: int, count: int, stream: int = 0) -> tuple[list[Stage], list[Stage]]:
        """The whole batch's stages, for the weak view and for the policy. The steps have stream 0."""
        config = self.config
        weak = draw_weak(config.augment, count, generator(config.training_seed, step, Purpose.WEAK, stream))
        rng = generator(config.training_seed, step, Purpose.WIDER, stream)
        return weak, draw_policy(config.augment, config.data.image_size, count, rng, self.own_operations)

    def for_shard(self, stages: list[Stage], shard: Shard) -> Stages:
        """This rank's rows, in the form that `apply` takes."""
        return [stage[shard.rows].dense() if self.dense else stage[shard.rows] for stage in stages]

    def apply(self, images: Tensor, stages: Stages) -> Tensor:
        for stage in stages:
            images = run_grouped(images, stage) if isinstance(stage, Stage) else self._run_dense(images, stage)
            images = images.contiguous(memory_format=torch.contiguous_format)  # another layout would compile again
        return images

    def _check(self, shard: Shard) -> None:
        """Holds the compiled stages to Kornia's own functions, and runs those if they differ."""
        images = trial_images(len(shard), self.config.data.image_size).to(self.runtime.device)
        weak, wider = self.draw(1, shard.total)
        for stage in (drawn[shard.rows] for drawn in (*weak, *wider)):
            ours = self._run_dense(images, upload_together(stage.dense(), images.device))
            if not agree(ours, run_grouped(images, stage), ROUNDING):
                self.runtime.ways.give_up(COMPILED_VIEWS, Problem("they differ from Kornia's own", wrong_values=True))
                return
