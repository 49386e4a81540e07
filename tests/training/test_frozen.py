"""A frozen lower part runs once, and the run is the one that it would have been without that."""

import logging
from collections import Counter

import pytest
import torch
from timm.models.vision_transformer import Block

from fastdg.engine.frozen import Cuts
from tests.support.runs import make_batch, make_trainer, metrics, train
from tests.support.weights import relative_error

CPU = torch.device("cpu")
COMMON = "optim.name=sgd optim.lr=0.01 dcaug.lam=0.3 teacher.decay=0.6 sfa.warmup=1 sfa.update_every=2"
VIT = "model.name=test_vit"
RESNET = "model.name=test_resnet model.pretrained={weights} data.image_size=64"
DOMAINS = "dcaug.domain_model=digits_cnn dcaug.domain_pretrained=false dcaug.domain_lr=1e-5"

# The settings, and where the frozen part ends and where training begins.
CASES = {
    "erm": (f"method=erm {VIT} model.tune=last:2", Cuts("blocks.3", "blocks.3")),
    "dcaug": (f"method=teach_dcaug {VIT} model.tune=lora:2", Cuts("blocks.3", "blocks.3")),
    "noise at the cut": (f"method=teach_dcaug_sfa {VIT} model.tune=attention:2", Cuts("blocks.3", "blocks.3")),
    "noise above": (f"method=teach_dcaug_sfa {VIT} model.tune=last:4", Cuts("blocks.1", "blocks.1")),
    "noise below": (f"method=teach_dcaug_sfa {VIT} model.tune=last:1", Cuts("blocks.4", "blocks.3")),
    "noise inside": (f"method=sfa_a {VIT} model.tune=last:2 sfa.layer=blocks.3.mlp", Cuts("blocks.3", "blocks.2")),
    "noise after all blocks": (f"method=sfa_s {VIT} model.tune=head sfa.layer=blocks", Cuts("", None)),
    "head": (f"method=teach_dcaug {VIT} model.tune=head", Cuts("", "")),
    "head with noise": (f"method=teach_dcaug_sfa {VIT} model.tune=head", Cuts("", "blocks.3")),
    "fused": (f"method=teach_dcaug_sfa {RESNET} model.tune=last:2", Cuts("layer2", "layer2")),
    "fused head": (f"method=teach_dcaug {RESNET} model.tune=head", Cuts("", "")),
    "live bn": (f"method=teach_dcaug_sfa {RESNET} model.tune=last:2 model.freeze_bn=false", Cuts("layer2", "layer2")),
    "in parts": (f"method=teach_dcaug_sfa {VIT} model.tune=last:2 train.micro_batch=4", Cuts("blocks.3", "blocks.3")),
    "per batch": (f"method=teach_dcaug {VIT} model.tune=last:2 dcaug.per_sample=false", Cuts("blocks.3", "blocks.3")),
    "domain reward": (f"method=dcaug_domain {DOMAINS} model.tune=last:2", Cuts("blocks.1", "blocks.1")),
    "mixed reward": (
        f"method=dcaug_domain dcaug.reward=mixed {DOMAINS} model.tune=last:2",
        Cuts("blocks.1", "blocks.1"),
    ),
    "mixup": (f"method=teach_dcaug objective.name=mixup {VIT} model.tune=last:2", Cuts("blocks.3", None)),
    "mixstyle": (f"method=teach_dcaug objective.name=mixstyle {RESNET} model.tune=last:2", Cuts("layer2", "layer1")),
    "sagm, miro": (f"method=sagm miro.enabled=true {VIT} model.tune=last:4", Cuts("blocks.1", "blocks.1")),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_sharing_gives_the_same_choices_losses_and_weights(case, weights, device):
    keys, cuts = CASES[case]
    outcomes = []
    for shares in (True, False):
        config, trainer = make_trainer(device, f"{COMMON} {keys.format(weights=weights)} train.share_frozen={shares}")
        assert (trainer.frozen and trainer.frozen.cuts) == (cuts if shares else None)
        start = {name: value.clone() for name, value in trainer.state_dict().items()}
        steps = [trainer.train_step(make_batch(number, config.data.image_size, device)) for number in range(1, 5)]
        state = trainer.state_dict()
        moves = [state[name] - start[name] for name in start if name.startswith(("label/model", "label/teacher"))]
        outcomes.append((torch.cat([totals.values for totals in steps]), moves))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=1e-4, atol=1e-5)
    assert relative_error(outcomes[0][1], outcomes[1][1]) < 1e-3


@pytest.fixture
def through_blocks(monkeypatch):
    """Counts the images that pass through frozen and through other blocks of a ViT, trials at start-up aside."""
    counts, forward = Counter(), Block.forward

    def counting(block, x, *arguments, **options):
        if isinstance(x, torch.Tensor) and len(x) > 2:
            counts[block.norm1.weight.data_ptr()] += len(x)
        return forward(block, x, *arguments, **options)

    monkeypatch.setattr(Block, "forward", counting)
    return counts


@pytest.mark.parametrize(("shares", "passes"), [(True, 2), (False, 5)])
def test_dcaug_takes_each_view_through_the_frozen_part_once(shares, passes, through_blocks):
    _, trainer = make_trainer(CPU, f"method=teach_dcaug {VIT} model.tune=last:2 train.share_frozen={shares}")
    trainer.train_step(batch := make_batch(1, 32, CPU))
    blocks = trainer.learners["label"].model.backbone.blocks
    counts = [through_blocks[block.norm1.weight.data_ptr()] / len(batch.images) for block in blocks]
    assert counts == [passes] * 4 + [3] * 2  # the teacher's own last blocks score twice more


@pytest.mark.slow
def test_validation_goes_through_the_frozen_part_once(digits, tmp_path, through_blocks):
    keys = f"method=erm {VIT} model.tune=last:2"
    shared = train(digits, tmp_path / "shared", keys)
    steps, validation, target = 6 * 12, 3 * 20, 80
    frozen, tuned = steps + validation + target, steps + 4 * validation + target  # three evaluations, and calibrating
    assert sorted(through_blocks.values()) == [frozen] * 4 + [tuned] * 2

    alone = train(digits, tmp_path / "alone", f"{keys} train.share_frozen=false")
    assert (shared["shared_frozen_part"], alone["shared_frozen_part"]) == (True, False)
    losses = [
        [line["val_loss"] for line in metrics(tmp_path / out) if "val_loss" in line] for out in ("shared", "alone")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and shared["target_by_class"] == alone["target_by_class"]


def test_the_teacher_and_the_state_hold_only_what_trains():
    _, trainer = make_trainer(CPU, f"method=teach_dcaug swad.enabled=true teacher.final=false {VIT} model.tune=lora:1")
    trainer.train_step(make_batch(1, 32, CPU))
    learner = trainer.learners["label"]
    own = {"backbone.blocks.5.attn.qkv.down", "backbone.blocks.5.attn.qkv.up", "head.weight", "head.bias"}
    student, teacher = learner.model.state_dict(), learner.teacher.model.state_dict()
    assert {name for name in student if student[name].data_ptr() != teacher[name].data_ptr()} == own
    assert {part for name in trainer.state_dict() for part in name.split("/") if "." in part} == own


@pytest.mark.slow
def test_a_backbone_that_cannot_share_says_so_and_trains(caplog):
    with caplog.at_level(logging.WARNING):
        _, trainer = make_trainer(CPU, "model.name=vit_small_patch16_dinov3 model.tune=last:2")
    assert trainer.frozen is None and "is not shared, so the run is slower" in caplog.text
    assert trainer.train_step(make_batch(1, 32, CPU)).metrics["loss"].isfinite()
