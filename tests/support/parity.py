"""The setting in which fastdg is compared with DomainBed: one tiny ResNet, its weights and its batches, in fp64.

`tests.parity.algorithms` runs DomainBed's own code in it, and keeps what that gave in `VALUES`.
"""

import zlib
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from fastdg.config import load_config
from fastdg.data.loading.batches import Batch
from fastdg.engine.trainer import Trainer
from fastdg.runtime.device import Runtime
from fastdg.runtime.ranks import ALONE

VALUES = Path(__file__).parents[1] / "methods" / "domainbed_values.json"
NET, SIZE, CLASSES, DOMAINS, EACH, LR, DECAY = "test_resnet", 32, 4, 3, 4, 1e-3, 0.01
KEYS = f"""model.name={NET} model.pretrained=false data.image_size={SIZE} data.batch_per_domain={EACH}
    augment.flip=0 augment.jitter=0 augment.gray=0 optim.lr={LR} optim.weight_decay={DECAY} model.dropout=0"""


class Case(NamedTuple):
    keys: str = ""
    hparams: dict = {}  # noqa: RUF012 (the same settings in DomainBed's names)
    steps: int = 4


ADVERSARIAL = {"lambda": 0.5, "d_steps_per_g_step": 2, "lr_d": 3e-3, "weight_decay_d": 0.1, "mlp_width": 16}
OF_ADVERSARY = "{0}.lam=0.5 {0}.discriminator_steps=2 {0}.lr=3e-3 {0}.weight_decay=0.1 {0}.width=16"
CASES = {
    "ERM": Case("method=erm"),
    "CORAL": Case("method=coral"),
    "MMD": Case("method=mmd"),
    "IRM": Case("method=irm irm.anneal=2", {"irm_penalty_anneal_iters": 2}),
    "VREx": Case("method=vrex vrex.anneal=2", {"vrex_penalty_anneal_iters": 2}),
    "GroupDRO": Case("method=groupdro groupdro.eta=0.5", {"groupdro_eta": 0.5}),
    # DomainBed's gradient penalty has a weight here, and fastdg has none.
    "DANN": Case(f"method=dann {OF_ADVERSARY.format('dann')}", ADVERSARIAL | {"grad_penalty": 10}, steps=5),
    "CDANN": Case(f"method=cdann {OF_ADVERSARY.format('cdann')}", ADVERSARIAL | {"grad_penalty": 10}, steps=5),
    "Mixup": Case("method=mixup"),
    "MLDG": Case("method=mldg", steps=2),
    "RSC": Case(
        "method=rsc rsc.feature_drop=0.2 rsc.batch_drop=0.1", {"rsc_f_drop_factor": 0.2, "rsc_b_drop_factor": 0.1}
    ),
    "SagNet": Case("method=sagnet", steps=2),
    "ERMPlusPlus": Case(
        "method=erm++ train.head_warmup=2 erm_plus_plus.average_from=4 erm_plus_plus.head_lr=3e-3",
        {"linear_steps": 1, "linear_lr": 3e-3},
        steps=30,
    ),
}


@contextmanager
def in_fp64():
    """In fp32, Adam magnifies rounding to several percent of the move within a few steps."""
    torch.set_default_dtype(torch.float64)
    try:
        with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def drawn(name, *shape):
    """From NumPy's legacy generator, whose numbers never change."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape))


def batch_of(step, shift=0):
    """Each class has a pattern, and each domain a tint. Every other batch lacks the last class."""
    labels = torch.from_numpy(np.random.RandomState(step).randint(CLASSES - step % 2, size=DOMAINS * EACH))
    domains = torch.arange(DOMAINS).repeat_interleave(EACH)
    coarse = drawn("classes", CLASSES, 3, 6, 6)[labels] + drawn("domains", DOMAINS, 3, 1, 1)[domains]
    coarse += drawn(f"step {step}", len(labels), 3, 6, 6)
    images = (128 + 40 * F.interpolate(coarse, SIZE, mode="bilinear")).round().to(torch.uint8)
    return Batch(step, images, (labels + shift) % CLASSES, domains, ALONE.shard(len(labels)))


def validation_batch():
    """Its labels are wrong, so its loss soon stops falling."""
    return batch_of(100, shift=1)


@torch.no_grad()
def set_start(**modules):
    """Weights and statistics that follow from their places alone."""
    for part, module in modules.items():
        named = [*module.named_parameters(), *((name, v) for name, v in module.named_buffers() if "running_" in name)]
        for number, (name, value) in enumerate(named):
            is_scale = name.endswith(("weight", "running_var"))
            noise = drawn(f"{part} {number}", *value.shape)
            value.copy_(noise * (3 / value[0].numel()) ** 0.5 if value.ndim > 1 else 0.1 * noise + is_scale)


def statistics_of(module):
    return [value for name, value in module.named_buffers() if "running_" in name]


def state_of(backbone, head):
    parts = {"weights": [*backbone.parameters(), *head.parameters()], "statistics": statistics_of(backbone)}
    return {part: torch.cat([value.detach().flatten() for value in values]) for part, values in parts.items()}


def moves(start, end):
    return {part: end[part] - start[part] for part in start}


def digest(move):
    """Its length, and its components along three fixed directions, each scaled to be about as large."""
    return [move.norm().item(), *(3**0.5 * drawn("directions", 3, len(move)) @ move).tolist()]


def our_trainer(keys):
    config = load_config("pacs", f"{KEYS} {keys}".split())
    split = SimpleNamespace(classes=list("abcd"), train=dict.fromkeys("xyz"))
    trainer = Trainer(config, split, Runtime(torch.device("cpu"), "fp32", False))
    learner = trainer.learners["label"]
    for model in (learner.model, trainer.final_model):
        set_start(backbone=model.backbone, head=model.head)
    set_start(**dict(learner.objective.named_children()))
    set_start(embedding=torch.nn.ParameterList(learner.objective.parameters(recurse=False)))
    return trainer


def our_moves(case, is_live, more=""):
    """How far the model that the run would save has moved."""
    trainer = our_trainer(f"{case.keys} model.freeze_bn={not is_live} train.steps={case.steps} {more}")
    model, held_out = trainer.final_model, validation_batch()
    start = state_of(model.backbone, model.head)
    while trainer.steps_left:
        trainer.train_step(batch_of(trainer.step + 1))
        for addon in trainer.addons:
            addon.after_evaluation(F.cross_entropy(model(held_out.images), held_out.labels).item())
    return moves(start, state_of(model.backbone, model.head)), trainer.step
