"""How often DCAug chooses the same view in fewer bits as in fp32, and how much of the reward that keeps."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from bench.end_to_end import headline
from bench.setting import Setting, open_data
from bench.table import Figure, Row
from fastdg.data.loading.batches import training_batches
from fastdg.data.loading.loader import Loader
from fastdg.engine.trainer import Trainer
from fastdg.methods.dcaug import Scores, reward
from fastdg.models.inference import for_inference
from fastdg.models.low_bits import in_fewer_bits

LAMBDAS = (0.2, 0.5, 0.8)


def measure(setting: Setting) -> Iterator[Row]:
    """After a short run, whose teacher lags by a fifth of its length, as in the protocol."""
    trained, scored = 20 * setting.sizes.turn, 3 * setting.sizes.turn
    case, runtime = headline(setting), replace(setting.runtime, compiled=False, cuda_graphs=False)
    config = setting.config(case, f"teacher.decay={1 - 5 / trained}")
    index, split = open_data(config)
    trainer = Trainer(config, split, runtime)
    models, size = [trainer.learners["label"].for_inference(each) for each in (False, True)], trainer.inference_batch
    scorers = {
        name: [for_inference(model, replace(runtime, precision=name), size) for model in models]
        for name in ("fp32", "bf16")
    }
    if quantised := [scorer for model in models if (scorer := in_fewer_bits(model, runtime, size))]:
        scorers[quantised[0].name] = quantised

    gains: dict[tuple[str, float], list[Tensor]] = defaultdict(list)  # the wider view's reward, over the weak one's
    with closing(Loader("torch", index, config.data, setting.batch_size(case), runtime.device)) as loader:
        batches = training_batches(config, index, split, loader, range(1, trained + scored + 2))
        for batch in islice(batches, trained):
            trainer.train_step(batch)
        for batch in batches:
            views, labels = trainer.views(batch), batch.labels.to(runtime.device)
            for name, pair in scorers.items():
                student, teacher = (Scores(scorer(torch.cat(views)).unflatten(0, (2, -1)), labels) for scorer in pair)
                for lam in LAMBDAS:
                    weak, wider = reward(student, teacher, lam)
                    gains[name, lam].append(wider - weak)

    network = f"{'pretrained' if setting.pretrained else 'random'} {case.network} after {trained} steps"
    images = f"{scored * setting.batch_size(case)} {'real' if setting.pacs else 'generated'} images"
    for name in list(scorers)[1:]:
        figures = []
        for lam in LAMBDAS:
            exact, rounded = (torch.cat(gains[each, lam][1:]) for each in ("fp32", name))  # int8 begins in floats
            same = (exact >= 0) == (rounded >= 0)
            figures.append(Figure(f"λ = {lam}:", [100 * float(same.float().mean())], "%"))
            figures.append(Figure("by reward", [100 * float(exact[same].abs().sum() / exact.abs().sum())], "%"))
        yield Row(f"the same view in {name} and fp32: {network}, {images}", figures)
