"""What sharing a frozen lower part saves in a DCAug step, and that it leaves the weights as they would be."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from bench.machine import seconds
from bench.setting import Case, Setting, open_data
from bench.table import Figure, Row
from fastdg.data.loading.batches import Batch, training_batches
from fastdg.data.loading.loader import Loader
from fastdg.engine.start_up import start_up
from fastdg.engine.trainer import Trainer
from fastdg.recipe.auto.for_device import SMALL

TUNES = ("last:4", "last:2")
PATCH = 14


def measure(setting: Setting) -> Iterator[Row]:
    runtime, sizes = setting.runtime, setting.sizes
    case = Case("pacs", sizes.network, "teach_dcaug")
    keys = [f"model.name={SMALL}", f"model.pretrained={setting.pretrained}"]
    keys.append(f"data.image_size={sizes.image_size // PATCH * PATCH}")
    config = setting.config(case, *keys)
    index, split = open_data(config)
    with closing(Loader("torch", index, config.data, setting.batch_size(case), runtime.device)) as loader:
        batches = list(training_batches(config, index, split, loader, range(1, 2 + sizes.rounds)))

    def build(*more: str) -> Trainer:
        trainer = Trainer(setting.config(case, *keys, *more), split, runtime)
        start_up(trainer, range(1, config.train.steps + 1))
        return trainer

    def turn(trainer: Trainer, batch: Batch) -> float:
        return seconds(lambda: trainer.train_step(replace(batch, step=trainer.step + 1)), runtime, sizes.turn)

    for tune in TUNES:
        arms = {
            "shared": build(f"model.tune={tune}"),
            "unshared": build(f"model.tune={tune}", "train.share_frozen=false"),
            "tuning all": build(),
        }
        start = _weights(arms["shared"])
        _, *rounds = ({name: turn(trainer, batch) for name, trainer in arms.items()} for batch in batches)
        figures = [Figure("shared", [len(batches[0].images) / times["shared"] for times in rounds], "images/s")]
        for other in ("unshared", "tuning all"):
            figures.append(Figure(f"over {other}", [times[other] / times["shared"] for times in rounds], "×"))
        shared, unshared = _weights(arms["shared"]), _weights(arms["unshared"])
        apart = 100 * float((shared - unshared).norm() / (unshared - start).norm())
        figures.append(Figure("weights apart, of how far they moved", [apart], "%"))
        yield Row(f"`teach_dcaug`, DINOv2-S, `model.tune={tune}`, {len(batches[0].images)} a step", figures)


def _weights(trainer: Trainer) -> Tensor:
    return torch.cat(
        [each.detach().flatten() for group in trainer.learners["label"].groups for each in group["params"]]
    )
